"""A model-written grammar that generates English-German sentence pairs for the demo.

The German has gender, case and number agreement, the verb second or last, and compounds. Words are sampled
by Zipf's law, so many are too rare for a small model to learn from the corpus alone. As in real references,
the German sometimes takes a less usual word or order.
"""

import itertools
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ensemble_kd_jax.data import text
from ensemble_kd_jax.storage.files import write_bytes

SPLIT_SIZES = {"train": 800, "valid": 300, "test": 500}


def _parse_table(entries: str) -> list[list[str]]:
    """Commas separate rows, spaces separate columns, and an underscore is a space inside a value."""
    return [[word.replace("_", " ") for word in entry.split()] for entry in entries.split(",")]


# English singular and plural, German singular and plural, gender.
_ANIMATE_NOUNS = _parse_table("""dog dogs Hund Hunde m, cat cats Katze Katzen f, child children Kind Kinder n,
    woman women Frau Frauen f, man men Mann Männer m, teacher teachers Lehrer Lehrer m, horse horses Pferd Pferde n,
    bird birds Vogel Vögel m, girl girls Mädchen Mädchen n, sister sisters Schwester Schwestern f,
    baker bakers Bäcker Bäcker m, friend friends Freund Freunde m, cow cows Kuh Kühe f, doctor doctors Arzt Ärzte m,
    aunt aunts Tante Tanten f, sheep sheep Schaf Schafe n, fox foxes Fuchs Füchse m, goat goats Ziege Ziegen f,
    king kings König Könige m, mouse mice Maus Mäuse f, painter painters Maler Maler m, duck ducks Ente Enten f,
    guest guests Gast Gäste m, pig pigs Schwein Schweine n, cook cooks Koch Köche m, goose geese Gans Gänse f,
    wolf wolves Wolf Wölfe m, daughter daughters Tochter Töchter f, thief thieves Dieb Diebe m,
    owl owls Eule Eulen f, frog frogs Frosch Frösche m, rabbit rabbits Kaninchen Kaninchen n""")
_INANIMATE_NOUNS = _parse_table("""house houses Haus Häuser n, table tables Tisch Tische m, door doors Tür Türen f,
    book books Buch Bücher n, chair chairs Stuhl Stühle m, lamp lamps Lampe Lampen f, boat boats Boot Boote n,
    tree trees Baum Bäume m, bag bags Tasche Taschen f, window windows Fenster Fenster n, ball balls Ball Bälle m,
    bridge bridges Brücke Brücken f, bed beds Bett Betten n, basket baskets Korb Körbe m, box boxes Kiste Kisten f,
    picture pictures Bild Bilder n, tower towers Turm Türme m, clock clocks Uhr Uhren f, tent tents Zelt Zelte n,
    fence fences Zaun Zäune m, bottle bottles Flasche Flaschen f, knife knives Messer Messer n, hat hats Hut Hüte m,
    bench benches Bank Bänke f, roof roofs Dach Dächer n, mirror mirrors Spiegel Spiegel m, cup cups Tasse Tassen f,
    sign signs Schild Schilder n, pot pots Topf Töpfe m, wall walls Mauer Mauern f, ship ships Schiff Schiffe n,
    carpet carpets Teppich Teppiche m, chain chains Kette Ketten f, gate gates Tor Tore n""")
_COMPOUNDS = _parse_table("""wooden Holz, garden Garten, glass Glas, stone Stein, summer Sommer, paper Papier,
    iron Eisen, winter Winter, school Schul, kitchen Küchen, silver Silber, village Dorf, toy Spielzeug,
    copper Kupfer""")
_ADJECTIVES = _parse_table("""small klein, old alt, big groß, beautiful schön, new neu, black schwarz,
    white weiß, heavy schwer, brown braun, strange seltsam, clean sauber, wet nass, famous berühmt, grey grau,
    dirty schmutzig, ugly hässlich, tiny winzig, important wichtig, dangerous gefährlich, colourful bunt,
    huge riesig, pretty hübsch""")
# English plain, third person and participle; the same in German; the object's case.
_VERBS = _parse_table("""see sees seen sehen sieht gesehen a, find finds found finden findet gefunden a,
    help helps helped helfen hilft geholfen d, carry carries carried tragen trägt getragen a,
    buy buys bought kaufen kauft gekauft a, thank thanks thanked danken dankt gedankt d,
    paint paints painted malen malt gemalt a, need needs needed brauchen braucht gebraucht a,
    trust trusts trusted vertrauen vertraut vertraut d, forget forgets forgotten vergessen vergisst vergessen a,
    wash washes washed waschen wäscht gewaschen a, answer answers answered antworten antwortet geantwortet d,
    hide hides hidden verstecken versteckt versteckt a, love loves loved lieben liebt geliebt a,
    sell sells sold verkaufen verkauft verkauft a, believe believes believed glauben glaubt geglaubt d,
    describe describes described beschreiben beschreibt beschrieben a, lose loses lost verlieren verliert verloren a,
    steal steals stolen stehlen stiehlt gestohlen a, admire admires admired bewundern bewundert bewundert a""")
# English singular and plural, then German. The first takes a participle.
_AUXILIARIES = _parse_table(
    "has have hat haben, can can kann können, must must muss müssen, wants_to want_to will wollen"
)
_POSSESSIVES = _parse_table("my mein, our unser, his sein, her ihr")
_PREPOSITIONS = _parse_table("behind hinter, under unter, next_to neben, in_front_of vor")
_TIME_ADVERBS = _parse_table("today heute, now jetzt, in_the_morning morgens, at_night nachts, on_Sundays sonntags")
_CONJUNCTIONS = _parse_table("because weil, although obwohl, while während, if wenn")
_SYNONYMS = _parse_table("""klein winzig, alt betagt, groß riesig, schön hübsch, neu neuartig, schwarz dunkel,
    weil da, wenn falls, obwohl obgleich, jetzt nun, Hund Köter, Hunde Köter, Katze Mieze, Katzen Miezen, Frau Dame,
    Frauen Damen, sieht erblickt, sehen erblicken, gesehen erblickt, findet entdeckt, finden entdecken,
    gefunden entdeckt""")
# By case (nominative, accusative, dative), for masculine, feminine, neuter and plural.
_DEFINITE_ARTICLES = dict(zip("nad", _parse_table("der die das die, den die das die, dem der dem den"), strict=True))
_STRONG_ENDINGS = dict(zip("nad", _parse_table("er e es e, en e es e, em er em en"), strict=True))


class _NounPhrase(NamedTuple):
    english: str
    german: str
    is_plural: bool


class _Clause(NamedTuple):
    """An English clause, and the parts of the German one, whose order depends on the sentence."""

    english: str
    subject: str
    finite_verb: str
    remainder: str


def _sample_zipf[T](rng: random.Random, items: Sequence[T]) -> T:
    return rng.choices(items, [rank**-1.3 for rank in range(1, len(items) + 1)])[0]


def _sample_synonym(rng: random.Random, word: str) -> str:
    """Return the synonym of `word` with probability 0.3, if it has one, and otherwise `word`."""
    return next((synonym for usual, synonym in _SYNONYMS if word == usual and rng.random() < 0.3), word)


def _generate_noun_phrase(rng: random.Random, nouns: list[list[str]], case: str) -> _NounPhrase:
    english_singular, english_plural, german_singular, german_plural, gender = _sample_zipf(rng, nouns)
    is_plural = rng.random() < 0.3
    english = english_plural if is_plural else english_singular
    german = _sample_synonym(rng, german_plural if is_plural else german_singular)
    if nouns is _INANIMATE_NOUNS and rng.random() < 0.35:
        modifier, prefix = _sample_zipf(rng, _COMPOUNDS)
        english = f"{modifier} {english}"
        german = prefix + german.lower()
    if is_plural and case == "d" and not german.endswith("n"):
        german += "n"

    form = "p" if is_plural else gender
    form_index = "mfnp".index(form)
    adjective_ending = "e" if case + form in ("nm", "nf", "nn", "af", "an") else "en"
    determiner_roll = rng.random()
    if determiner_roll < 0.5:
        article = "the"
        determiner = _DEFINITE_ARTICLES[case][form_index]
    else:
        is_indefinite = determiner_roll < 0.8 and not is_plural
        article, determiner = ("a", "ein") if is_indefinite else _sample_zipf(rng, _POSSESSIVES)
        # Where "ein" and the possessives have no ending, the adjective shows the gender.
        if case + form in ("nm", "nn", "an"):
            adjective_ending = _STRONG_ENDINGS[case][form_index]
        else:
            determiner += _STRONG_ENDINGS[case][form_index]
    if rng.random() < 0.5:
        adjective, stem = _sample_zipf(rng, _ADJECTIVES)
        english = f"{adjective} {english}"
        german = f"{_sample_synonym(rng, stem)}{adjective_ending} {german}"
    if article == "a" and english[0] in "aeiou":
        article = "an"
    return _NounPhrase(f"{article} {english}", f"{determiner} {german}", is_plural)


def _generate_clause(rng: random.Random) -> _Clause:
    subject = _generate_noun_phrase(rng, _ANIMATE_NOUNS, "n")
    *verb_forms, case = _sample_zipf(rng, _VERBS)
    english_forms = verb_forms[:3]
    german_forms = verb_forms[3:]
    object_nouns = _ANIMATE_NOUNS if case == "d" or rng.random() < 0.3 else _INANIMATE_NOUNS
    english, german, _ = _generate_noun_phrase(rng, object_nouns, case)
    if rng.random() < 0.3:
        english_preposition, german_preposition = _sample_zipf(rng, _PREPOSITIONS)
        location = _generate_noun_phrase(rng, _INANIMATE_NOUNS, "d")
        english = f"{english} {english_preposition} {location.english}"
        adverbial = f"{german_preposition} {location.german}"
        german = f"{adverbial} {german}" if rng.random() < 0.3 else f"{german} {adverbial}"
    if rng.random() < 0.5:
        form_index = 0 if subject.is_plural else 1
        english_verb = english_forms[form_index]
        finite_verb = _sample_synonym(rng, german_forms[form_index])
    else:
        auxiliary = _sample_zipf(rng, _AUXILIARIES)
        english_auxiliary, finite_verb = auxiliary[1::2] if subject.is_plural else auxiliary[::2]
        form_index = 2 if auxiliary is _AUXILIARIES[0] else 0
        english_verb = f"{english_auxiliary} {english_forms[form_index]}"
        german = f"{german} {_sample_synonym(rng, german_forms[form_index])}"
    return _Clause(f"{subject.english} {english_verb} {english}", subject.german, finite_verb, german)


def generate_pair(rng: random.Random) -> tuple[str, str]:
    """Generate an English sentence and its German translation."""
    english, subject, finite_verb, remainder = _generate_clause(rng)
    german = f"{subject} {finite_verb} {remainder}"
    inverted_german = f"{finite_verb} {subject} {remainder}"
    structure_roll = rng.random()
    if structure_roll < 0.25:
        english_adverb, german_adverb = _sample_zipf(rng, _TIME_ADVERBS)
        english = f"{english_adverb} {english}"
        german = f"{_sample_synonym(rng, german_adverb)} {inverted_german}"
    elif structure_roll < 0.6:
        english_conjunction, german_conjunction = _sample_zipf(rng, _CONJUNCTIONS)
        clause = _generate_clause(rng)
        german_conjunction = _sample_synonym(rng, german_conjunction)
        english_subordinate = f"{english_conjunction} {clause.english}"
        german_subordinate = f"{german_conjunction} {clause.subject} {clause.remainder} {clause.finite_verb}"
        if structure_roll < 0.4:
            english = f"{english_subordinate}, {english}"
            german = f"{german_subordinate}, {inverted_german}"
        else:
            english = f"{english} {english_subordinate}"
            german = f"{german}, {german_subordinate}"
    return f"{english[0].upper()}{english[1:]}.", f"{german[0].upper()}{german[1:]}."


def write_corpus(directory: Path) -> None:
    """Write SPLIT.en and SPLIT.de for each split. The text is deterministic, and no source occurs twice."""
    rng = random.Random(0)
    pairs: dict[str, str] = {}
    while len(pairs) < sum(SPLIT_SIZES.values()):
        pairs.update([generate_pair(rng)])
    shuffled_pairs = iter(rng.sample(list(pairs.items()), len(pairs)))
    directory.mkdir(parents=True, exist_ok=True)
    for split, pair_count in SPLIT_SIZES.items():
        sources, targets = zip(*itertools.islice(shuffled_pairs, pair_count), strict=True)
        write_bytes(directory / f"{split}.en", text.encode_lines(sources))
        write_bytes(directory / f"{split}.de", text.encode_lines(targets))
