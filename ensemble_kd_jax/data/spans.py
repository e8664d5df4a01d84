"""Random spans that a translation must copy: numbers, URLs, e-mail addresses, emoji, foreign words and identifiers."""

# ruff: noqa: SIM905
import functools
import string
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from random import Random

import regex

_SCRIPTS = {
    "Cyrillic": (0x430, 0x460),
    "Greek": (0x3AC, 0x3CF),
    "Han": (0x4E00, 0x9FA6),
    "Hiragana": (0x3041, 0x3094),
    "Katakana": (0x30A1, 0x30F7),
    "Hangul": (0xAC00, 0xD7A4),
    "Arabic": (0x627, 0x64B),
    "Hebrew": (0x5D0, 0x5EB),
    "Devanagari": (0x905, 0x94E),
    "Thai": (0xE01, 0xE3A),
    "Armenian": (0x561, 0x587),
    "Georgian": (0x10D0, 0x10F1),
    "Bengali": (0x985, 0x9CE),
    "Tamil": (0xB85, 0xBCE),
    "Ethiopic": (0x1200, 0x1358),
    "Mongolian": (0x1820, 0x1843),
}
_SCRIPT_WEIGHTS = {"Cyrillic": 8, "Han": 6, "Greek": 4, "Hiragana": 2, "Katakana": 2, "Hangul": 2, "Arabic": 3}
MIN_SOURCE_SCRIPT_FRACTION = 0.02  # Words in a script with this fraction of the sources' characters are translated.
_ONSETS = [*"bcdfghjklmnprstvwz" * 3, *"qxy", "", "", *"ch sh th st tr br kr sz sch ll nn ss tt rr zz ng nd rk".split()]
_VOWELS = [*"aeiou" * 5, "y", *"aa ee oo ai au ei ia ie ou ua".split()]
_CODAS = [*[""] * 24, *"nnrrlsskmtdgx"]
_ACCENTED_LETTERS = {
    "a": "áàâäãåăąāæảạấ", "c": "çčć", "d": "ďđð", "e": "éèêëěęėēếệễ", "g": "ğ", "i": "íìîïıīị", "l": "łľ",
    "n": "ñńň", "o": "óòôöõøőōơœồộở", "r": "ř", "s": "šśşșß", "t": "ťțþ", "u": "úùûüůűūưứ", "y": "ýÿ", "z": "žźż",
}  # fmt: skip
_DOMAINS = "com com com com org org net edu gov io de fr cn mn ru co.uk info eu dev app ai".split()
_EXTENSIONS = "html htm php pdf jpg png txt json csv py js zip docx mp4".split()
_ALPHABETS = (
    string.ascii_letters + string.digits,
    string.ascii_uppercase + string.digits,
    string.ascii_lowercase + string.digits,
    string.hexdigits[:16],
    string.ascii_uppercase,
)
_NUMBER_FORMATS = (
    "##:##", "#:##", "##:##:##", "20##-##-##", "##/##/20##", "##.##.19##", "+## ### #######", "+#-###-###-####",
    "(###) ###-####", "###-####", "#.#.#", "v#.##.#", "###.###.#.##", "#/#", "##-##", "19##", "20##", "##x##",
)  # fmt: skip
_TEMPLATES = (
    "@{}", "@{}", "#{}", "#{}", "{{{}}}", "{{{{{}}}}}", "<{}>", "</{}>", "[{}]", "${}", "${{{}}}", "%{}%", "%({})s",
    "{}()", "`{}`", "--{}", ":{}:", "&{};", "*{}*", "{}™", "{}®",
)  # fmt: skip


@functools.cache
def _list_characters(pattern: str, start: int = 0xA1, stop: int = sys.maxunicode + 1) -> list[str]:
    return regex.findall(pattern, "".join(map(chr, range(start, stop))), regex.V1)


class SpanGenerator:
    """Draws spans for one corpus.

    URLs and identifiers contain the corpus's `words`, so that a model learns not to translate them there. No foreign
    word is in a script of `source_text`, except for Latin.
    """

    def __init__(self, words: Sequence[str], source_text: str) -> None:
        self._words = [word.lower() for word in words if word.isascii() and word.isalpha() and len(word) <= 12]
        scripts = [
            script
            for script in _SCRIPTS
            if len(regex.findall(rf"\p{{{script}}}", source_text)) < MIN_SOURCE_SCRIPT_FRACTION * len(source_text)
        ]
        self._scripts = list(Counter({script: _SCRIPT_WEIGHTS.get(script, 1) for script in scripts}).elements())
        weights: dict[Callable[[Random], str], int] = {
            self._generate_number: 8,
            self._generate_url: 6,
            self._generate_email_address: 6,
            self._generate_emoji: 3,
            self._generate_latin_name: 7,
            self._generate_script_word: 4,
            self._generate_identifier: 5,
            self._generate_code: 3,
        }
        self._generators = list(Counter(weights).elements())

    def generate_span(self, rng: Random) -> str:
        return rng.choice(self._generators)(rng)

    def extend_word(self, word: str, rng: Random) -> str:
        """Return an e-mail address, a host name or an identifier that starts with `word`."""
        suffix = rng.choice(
            (
                "",
                "",
                _generate_digits(rng, rng.randint(1, 3)),
                *(separator + self._generate_word(rng) for separator in ".._"),
            )
        )
        if rng.random() < 0.7:
            return f"{word}{suffix}@{self._generate_word(rng)}.{rng.choice(_DOMAINS)}"
        return word + (suffix or "." + rng.choice(_DOMAINS + _EXTENSIONS))

    def _generate_number(self, rng: Random) -> str:
        if rng.random() < 0.25:
            return "".join(rng.choice(string.digits) if mark == "#" else mark for mark in rng.choice(_NUMBER_FORMATS))
        digits = _generate_digits(rng, rng.choice((2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 8, 9, 10, 12)))
        group_separator, decimal_separator = rng.choice((",.", ",.", ".,"))
        number = f"{int(digits):,}".replace(",", group_separator) if rng.random() < 0.3 else digits
        if len(digits) < 8 and rng.random() < 0.3:
            number += decimal_separator + _generate_digits(rng, rng.choice((1, 2, 2, 3, 5)))
        affixes = ("${}", "€{}", "£{}", "¥{}", "{}€", "{}%", "{}%", "-{}", "#{}", "{}°C", "{}kg", "{}km", "{}GB")
        return rng.choice(affixes).format(number) if rng.random() < 0.25 else number

    def _generate_word(self, rng: Random) -> str:
        """A lowercase ASCII word, from the corpus or invented."""
        if self._words and rng.random() < 0.75:
            return rng.choice(self._words)
        return _generate_syllables(rng, rng.randint(1, 3))

    def _generate_name(self, rng: Random, separators: Sequence[str]) -> str:
        """One or two words, and sometimes digits."""
        name = rng.choice(separators).join(self._generate_word(rng) for _ in range(rng.randint(1, 2)))
        if rng.random() < 0.25:
            name += rng.choice(("", *separators)) + _generate_digits(rng, rng.randint(1, 4))
        return name

    def _generate_host(self, rng: Random) -> str:
        subdomain = self._generate_word(rng) + "." if rng.random() < 0.2 else ""
        domain = (
            rng.choice(_DOMAINS) if rng.random() < 0.85 else _generate_characters(rng, string.ascii_lowercase, 2, 3)
        )
        return f"{subdomain}{self._generate_name(rng, ('', '-'))}.{domain}"

    def _generate_path(self, rng: Random, depth: int) -> str:
        def generate_segment() -> str:
            if rng.random() < 0.7:
                return self._generate_name(rng, "-_")
            return _generate_characters(rng, rng.choice((string.digits, *_ALPHABETS)), 1, 8)

        path = "".join(f"/{generate_segment()}" for _ in range(depth))
        return f"{path}.{rng.choice(_EXTENSIONS)}" if depth and rng.random() < 0.3 else path

    def _generate_url(self, rng: Random) -> str:
        prefix = rng.choice(("https://", "https://", "https://www.", "http://", "http://www.", "www.", ""))
        url = prefix + self._generate_host(rng) + self._generate_path(rng, rng.choice((0, 1, 1, 1, 2, 2, 3)))
        for separator in "?&":
            if rng.random() > 0.25:
                break
            key = rng.choice(("id", rng.choice(string.ascii_lowercase), self._generate_word(rng)))
            url += f"{separator}{key}={_generate_characters(rng, rng.choice((string.digits, *_ALPHABETS)), 1, 6)}"
        return url + rng.choice(("/", "#" + self._generate_word(rng))) if rng.random() < 0.1 else url

    def _generate_email_address(self, rng: Random) -> str:
        initial = rng.choice(string.ascii_lowercase) + "." if rng.random() < 0.1 else ""
        return f"{initial}{self._generate_name(rng, '..._-+')}@{self._generate_host(rng)}"

    def _generate_emoji(self, rng: Random) -> str:
        def generate_sequence() -> str:
            draw = rng.random()
            if draw < 0.06:
                return _generate_characters(rng, _list_characters(r"\p{Regional_Indicator}", 0x1F1E6, 0x1F200), 2, 2)
            if draw < 0.14:
                return rng.choice(_list_characters(r"[\p{S}&&\p{Bidi_Class=ON}]", stop=0x2800))
            if draw < 0.24:
                return rng.choice(_list_characters(r"\p{Emoji}", stop=0x3000)) + rng.choice(("", "\ufe0f"))
            emoji = _list_characters(r"\p{Emoji_Presentation}", 0x1F300, 0x1FB00)
            if draw < 0.3:
                return rng.choice(emoji) + chr(rng.randint(0x1F3FB, 0x1F3FF))
            return "\u200d".join(rng.choices(emoji, k=rng.randint(2, 3))) if draw < 0.35 else rng.choice(emoji)

        if rng.random() < 0.08:
            return generate_sequence() * rng.randint(2, 3)
        return "".join(generate_sequence() for _ in range(rng.choice((1, 1, 1, 2, 3))))

    def _generate_latin_name(self, rng: Random) -> str:
        def generate_word() -> str:
            if len(self._words) > 1 and rng.random() < 0.4:  # Natural letter sequences, and so longer subwords.
                word = rng.choice(self._words)[: rng.randint(3, 6)] + rng.choice(self._words)[-rng.randint(2, 6) :]
            else:
                word = _generate_syllables(rng, rng.choice((2, 2, 3, 3, 4, 5)))
            rate = rng.choice((0, 0.1, 0.25))
            letters = (
                rng.choice(_ACCENTED_LETTERS.get(letter, letter)) if rng.random() < rate else letter for letter in word
            )
            return "".join(letters)

        name = rng.choice("    -").join(generate_word() for _ in range(rng.choice((1, 1, 1, 2))))
        return name.title() if rng.random() < 0.7 else name

    def _generate_script_word(self, rng: Random) -> str:
        script = rng.choice(self._scripts)
        letters = _list_characters(r"[\p{L}\p{M}]", *_SCRIPTS[script])
        max_length = 4 if script in ("Han", "Hangul") else 10 if letters[0] < "\u0800" else 6
        words = (_generate_characters(rng, letters, 2, max_length) for _ in range(2 if rng.random() < 0.1 else 1))
        name = rng.choice(" -").join(words)
        return name.title() if rng.random() < 0.5 else name

    def _generate_identifier(self, rng: Random) -> str:
        draw = rng.random()
        if draw < 0.5:
            name = self._generate_name(rng, ("_", ""))
            return rng.choice(_TEMPLATES).format(name.title() if rng.random() < 0.25 else name)
        if draw < 0.7:
            path = self._generate_path(rng, rng.randint(1, 3))
            return rng.choice((path, path, "~" + path, "C:" + path.replace("/", "\\")))
        first = self._generate_word(rng)
        second = self._generate_word(rng)
        return rng.choice(
            (
                f"{first}_{second}",
                f"{first}_{second}".upper(),
                f"{first.upper()}-{_generate_digits(rng, rng.randint(1, 4))}",
                f"{first.upper()}.{rng.choice(_EXTENSIONS)}",
                first + second.title(),
                first[0] + second.title(),
                first.title() + second.title(),
                f"{first}.{rng.choice(_EXTENSIONS)}",
                f"{first}_{second}.{rng.choice(_EXTENSIONS)}",
            )
        )

    def _generate_code(self, rng: Random) -> str:
        if rng.random() < 0.15:
            return rng.choice(
                ("%s", "%d", "{0}", "{1}", _generate_characters(rng, string.punctuation + _ALPHABETS[0], 3, 8))
            )
        alphabets = rng.choices((string.digits, *_ALPHABETS), k=rng.randint(1, 3))
        return rng.choice(("", "-", "-", "_", "/", ".", ":")).join(
            _generate_characters(rng, alphabet, 2, 6) for alphabet in alphabets
        )


def _generate_characters(rng: Random, alphabet: Sequence[str], min_length: int, max_length: int) -> str:
    return "".join(rng.choices(alphabet, k=rng.randint(min_length, max_length)))


def _generate_digits(rng: Random, length: int) -> str:
    """Some numbers are round and many repeat a digit, since a run of one digit is the hardest to copy."""
    zero_count = rng.randrange(length) if rng.random() < 0.2 else 0
    digits = rng.choice(string.digits)
    while len(digits) < length - zero_count:
        digits += digits[-1] if rng.random() < 0.2 else rng.choice(string.digits)
    return digits + "0" * zero_count


def _generate_syllables(rng: Random, count: int) -> str:
    if rng.random() < 0.3:  # Only open syllables, as in Japanese or Swahili.
        return "".join(rng.choice("bdghkkmmnnrrsttvwy") + rng.choice("aaeioou") for _ in range(count + 1))
    return "".join(rng.choice(_ONSETS) + rng.choice(_VOWELS) + rng.choice(_CODAS) for _ in range(count))
