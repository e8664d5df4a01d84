"""Measure what cleaning drops from clean corpora, and from Multi30k mixed with as many noisy pairs again.

    python tools/benchmark_cleaning.py --data DIR [--only NAME ...] [--write DIR]

DIR has the corpora of CORPORA, as CORPUS/SPLIT.LANGUAGE.gz. --write stores each mix as a data directory.
"""

import argparse
import html
import random
import shutil
import time
from collections import Counter
from pathlib import Path

from ensemble_kd_jax.cleaning.cleaner import Cleaner, sample_pairs
from ensemble_kd_jax.data import text

# Directory, split, source and target.
CORPORA = [
    *(("multi30k", "train", *pair.split("-")) for pair in ("en-de", "en-fr", "en-cs", "de-fr", "de-cs", "fr-cs")),
    ("tatoeba-en-de", "train", "en", "de"),
    ("tatoeba-en-zh", "train", "en", "zh"),
    ("3am-en-zh", "train", "en", "zh"),
    *(("massive", "train", *pair.split("-")) for pair in ("mn-zh", "en-zh", "en-mn")),
    *(("ntrex", "test", *pair.split("-")) for pair in ("en-de", "en-ro", "en-mn", "en-zh", "mn-zh")),
    *(("wmt14-en-de", split, "en", "de") for split in ("valid", "test")),
    *(("wmt16-en-ro", split, "en", "ro") for split in ("valid", "test")),
    ("wmt17-zh-en", "test", "zh", "en"),
]
# The relative amount of each kind of noise.
MIXES = {
    "a": {"misaligned": 3, "shifted": 1, "copied": 1, "french_target": 1, "swapped": 1, "truncated_target": 1,
          "shuffled_target": 1, "concatenated_target": 1},
    "b": {"similar_length": 2, "news_target": 1, "copied_target": 1, "czech_target": 1, "french_source": 1,
          "french_czech": 0.5, "truncated_source": 1, "cut_target": 1, "shuffled_source": 1, "concatenated_source": 1,
          "short": 0.5, "markup": 0.5, "mojibake": 0.5, "random_characters": 0.5},
    "c": {"similar_length": 1, "shifted": 1, "french_source": 0.2, "czech_target": 0.05, "news_source": 1, "copied": 2,
          "swapped_halves": 1, "first_half_target": 1, "shuffled_both": 1, "truncated_source": 0.5,
          "boilerplate_target": 0.7, "repeated_target": 0.3, "romanian_news": 0.1, "half_translated": 0.7},
    "d": {"misaligned": 2, "shifted_far": 1, "news_both": 0.5, "czech_source": 1, "french_target": 1, "copied": 1,
          "copied_target": 0.5, "swapped": 0.5, "short_target": 1, "tail_target": 1, "shuffled_source": 0.5,
          "shuffled_target": 0.5, "concatenated_target": 1, "url_target": 0.5, "markup": 0.5, "mojibake": 0.5},
    "e": {"misaligned": 1.5, "similar_length": 1, "shifted": 1, "german_czech": 0.5, "english_source_target": 0.5,
          "czech_target": 1, "french_source": 1, "copied": 1.5, "swapped": 1, "dropped_words": 0.7, "cut_source": 0.7,
          "truncated_target": 1, "reversed_target": 0.7, "shuffled_source": 0.7, "short": 0.7, "prefixed_target": 0.7},
    "misaligned": {"misaligned": 1},
    "french": {"french_target": 1},
}  # fmt: skip
BOILERPLATE = [
    "Alle Rechte vorbehalten.",
    "Hier klicken, um das Bild zu vergrößern",
    "Startseite | Kontakt | Impressum",
]


def read_pairs(directory, split, *languages):
    return [row for row in text.read_parallel([directory / f"{split}.{code}.gz" for code in languages]) if all(row)]


def generate_noise(kind, rows, news, rng):
    """Return a noisy English-German pair of `kind`, from `rows` of English, German, French and Czech."""
    index = rng.randrange(len(rows) - 1)
    english, german, french, czech = rows[index]
    other = rng.choice(rows)

    def shuffle_words(line):
        return " ".join(rng.sample(line.split(), len(line.split())))

    def truncate_words(line):
        return " ".join(line.split()[: max(1, int(len(line.split()) * rng.uniform(0.3, 0.7)))])

    def get_half(line, index):
        words = line.split()
        return " ".join((words[: len(words) // 2 + 1], words[len(words) // 2 + 1 :])[index])

    generators = {
        "misaligned": lambda: (english, other[1]),
        "shifted": lambda: (english, rows[index + 1][1]),
        "similar_length": lambda: (
            english,
            min((row[1] for row in rng.sample(rows, 30)), key=lambda line: abs(len(line) - len(german))),
        ),
        "news_target": lambda: (english, rng.choice(news)[1]),
        "copied": lambda: (english, english),
        "copied_target": lambda: (german, german),
        "swapped": lambda: (german, english),
        "french_target": lambda: (english, french),
        "czech_target": lambda: (english, czech),
        "french_source": lambda: (french, german),
        "french_czech": lambda: (french, czech),
        "truncated_target": lambda: (english, truncate_words(german)),
        "truncated_source": lambda: (truncate_words(english) + ".", german),
        "cut_target": lambda: (english, german[: max(2, len(german) // 2)].strip()),
        "shuffled_target": lambda: (english, shuffle_words(german)),
        "shuffled_source": lambda: (shuffle_words(english.rstrip(".")) + ".", german),
        "concatenated_target": lambda: (english, f"{german} {other[1]}"),
        "concatenated_source": lambda: (f"{other[0]} {english}", german),
        "news_source": lambda: (rng.choice(news)[0], german),
        "swapped_halves": lambda: (english, f"{get_half(german, 0)} {get_half(other[1], 1)}"),
        "first_half_target": lambda: (english, get_half(german, 0)),
        "shuffled_both": lambda: (shuffle_words(english), shuffle_words(german)),
        "boilerplate_target": lambda: (english, rng.choice(BOILERPLATE)),
        "repeated_target": lambda: (english, " ".join(german.split()[:3] * 4)),
        "romanian_news": lambda: (english, rng.choice(news)[2]),
        "half_translated": lambda: (english, f"{get_half(german, 0)} {get_half(english, 1)}"),
        "shifted_far": lambda: (rows[index - 3][0], german),
        "news_both": lambda: (rng.choice(news)[0], rng.choice(news)[1]),
        "czech_source": lambda: (czech, german),
        "short_target": lambda: (english, " ".join(german.split()[: rng.randint(1, 3)])),
        "tail_target": lambda: (english, " ".join(german.split()[len(german.split()) // 2 :])),
        "url_target": lambda: (english, f"https://example.com/bilder/{index}.jpg {rng.randint(1, 999)} KB"),
        "german_czech": lambda: (german, czech),
        "english_source_target": lambda: (english, other[0]),
        "dropped_words": lambda: (english, " ".join(german.split()[::2])),
        "cut_source": lambda: (english[: len(english) * 2 // 5], german),
        "reversed_target": lambda: (english, " ".join(german.split()[::-1])),
        "prefixed_target": lambda: (english, f"{rng.choice(news)[1][:60]} {german}"),
        "short": lambda: (" ".join(english.split()[:2]), " ".join(german.split()[:2])),
        "markup": lambda: (english, f'<span class="c{index}">{html.escape(german)}</span>'),
        "mojibake": lambda: (english, f"„{german}“".encode().decode("cp1252", "replace")),
        "random_characters": lambda: (
            english,
            "".join(rng.choices("abcdefghijklmnopqrstuvwxyz0123#/  ", k=50)).strip(),
        ),
    }
    return tuple(line.strip() for line in generators[kind]())


def classify_pairs(pairs, valid=()):
    started_at = time.process_time()
    cleaner = Cleaner(sample_pairs(pairs), valid)
    reasons = [reason for _, reason in cleaner.classify_pairs(pairs)]
    return reasons, f"{time.process_time() - started_at:.1f} CPU s {' '.join(cleaner.notes)}"


def format_reasons(reasons):
    counts = Counter(reason for reason in reasons if reason not in ("", "leak"))
    return f"{counts.total() / len(reasons):.2%} of {len(reasons):,} dropped {dict(counts.most_common())}"


def measure_mix(name, data_directory, output_directory):
    directory = data_directory / "multi30k"
    rows = read_pairs(directory, "train", "en", "de", "fr", "cs")
    news = read_pairs(data_directory / "ntrex", "test", "en", "de", "ro")
    rng = random.Random(name)
    kinds = rng.choices(list(MIXES[name]), list(MIXES[name].values()), k=len(rows))
    labeled_pairs = [("clean", row[:2]) for row in rows]
    labeled_pairs += [(kind, generate_noise(kind, rows, news, rng)) for kind in kinds]
    rng.shuffle(labeled_pairs)
    labels, pairs = zip(*labeled_pairs, strict=True)
    if output_directory:
        (output_directory / name).mkdir(parents=True, exist_ok=True)
        for side, language in enumerate(("en", "de")):
            with text.open_file(output_directory / name / f"train.{language}.gz", "wb") as file:
                file.write(text.encode_lines(pair[side] for pair in pairs))
            for split in ("valid", "test"):
                shutil.copyfile(
                    directory / f"{split}.{language}.gz", output_directory / name / f"{split}.{language}.gz"
                )
    reasons, summary = classify_pairs(pairs, read_pairs(directory, "valid", "en", "de"))
    dropped = Counter(label == "clean" for label, reason in zip(labels, reasons, strict=True) if reason)
    print(
        f"{name}: precision {dropped[False] / dropped.total():.1%}, recall {dropped[False] / len(rows):.1%}, {summary}"
    )
    for kind in ("clean", *MIXES[name]):
        kind_reasons = [reason for label, reason in zip(labels, reasons, strict=True) if label == kind]
        print(f"  {kind}: {format_reasons(kind_reasons)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", help="mixes, or beginnings of CORPUS/SPLIT/SOURCE/TARGET")
    parser.add_argument("--write", type=Path, metavar="DIR")
    arguments = parser.parse_args()
    for directory, *selection in CORPORA:
        name = "/".join([directory, *selection])
        if not arguments.only or name.startswith(tuple(arguments.only)):
            reasons, summary = classify_pairs(read_pairs(arguments.data / directory, *selection))
            print(f"{name}: {format_reasons(reasons)}, {summary}", flush=True)
    for name in MIXES:
        if not arguments.only or name in arguments.only:
            measure_mix(name, arguments.data, arguments.write)


if __name__ == "__main__":
    main()
