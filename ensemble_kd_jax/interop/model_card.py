"""An export's README.md, and the preprocessing modules that its example imports."""

import inspect
import re
from pathlib import Path
from typing import Literal

import jinja2

from ensemble_kd_jax.data import normalization, sentences
from ensemble_kd_jax.data.vocabulary import MarianVocabulary
from ensemble_kd_jax.models.model import TranslationModel

_UNSPACED_LANGUAGE = re.compile(r"(zh|zho|cmn|yue|ja|jpn)(?![a-z])", re.IGNORECASE)
_TEMPLATE = r"""---
library_name: {{ library }}
pipeline_tag: translation
language: ["{{ source }}", "{{ target }}"]
tags: ["translation"{{ ', "marian"' if library == "transformers" }}]
---

# Translation from `{{ source }}` to `{{ target }}`

A Transformer exported by ensemble_kd_jax, with {{ architecture.encoder_layers }} encoder and
{{ architecture.decoder_layers }} decoder layers of width {{ architecture.width }}, and {{ weight_count }} weights.

## Use

To match `ekd translate`, do for each line what the example does:

1. Normalize it to NFC, with single spaces and no control or invisible characters other than those of a spelling.
2. Split it into sentences, translate each, and join the results. The model drops or merges a second sentence.
3. Leave a blank line blank.

`ekd_normalization.py` and `ekd_sentences.py` in this directory are ensemble_kd_jax's code for the first two steps
(Apache-2.0), and do not import it.

```sh
pip install {{ "transformers torch" if library == "transformers" else library }} sentencepiece regex sentencex
```

```python
import sys

directory = "."  # The path of this directory.
sys.path.insert(0, directory)

from ekd_normalization import normalize_text
from ekd_sentences import split_sentences
{% if library == "transformers" %}
from transformers import MarianMTModel, MarianTokenizer

tokenizer = MarianTokenizer.from_pretrained(directory)
model = MarianMTModel.from_pretrained(directory)


def translate_sentence(sentence):
    batch = tokenizer([{{ (code + " ") | literal + " + " if code }}sentence], return_tensors="pt")
    output = model.generate(**batch, max_length=3 * batch["input_ids"].shape[1] + 10)
    return tokenizer.decode(output[0], skip_special_tokens=True)
{% else %}
from ctranslate2 import Translator
from sentencepiece import SentencePieceProcessor

source = SentencePieceProcessor(f"{directory}/source.spm")
target = SentencePieceProcessor(f"{directory}/target.spm")
translator = Translator(directory)


def translate_sentence(sentence):
    pieces = {{ [code] | literal + " + " if code }}source.encode(sentence, out_type=str)
    options = {"beam_size": 4, "num_hypotheses": 4, "disable_unk": True, "max_decoding_length": 3 * len(pieces) + 10}
    (result,) = translator.translate_batch([pieces], **options)
    return target.decode(result.hypotheses[0]).replace("\u2581", " ").strip()
{% endif %}


def translate_line(line):
    sentences = [part.strip() for part in split_sentences(normalize_text(line), {{ language | literal }})]
{% if is_imported %}
    translations = [translate_sentence(sentence) for sentence in sentences if sentence]
    return "{{ separator }}".join(translations)
{% else %}
    # SentencePiece reads U+2581 as a space, so this vocabulary encodes a literal one as U+FDD0.
    translations = [translate_sentence(sentence.replace("\u2581", "\ufdd0")) for sentence in sentences if sentence]
    return "{{ separator }}".join(translations).replace("\ufdd0", "\u2581")
{% endif %}


print(translate_line("Your text. It may have several sentences."))
```

`ekd translate` also splits a sentence of more than {{ max_length }} subwords at punctuation or spaces.
Do that too for such input, of which the model may drop or repeat parts.
The engines' searches can differ in close decisions and at the length limit.
{% if library == "transformers" %}

The tokenizer recommends sacremoses, but does not use it.
{% endif %}

Before you share the model, add its training data, its scores and a license that its data and teachers allow.
"""


def write_model_card(model: TranslationModel, directory: Path, library: Literal["ctranslate2", "transformers"]) -> None:
    """Write README.md, with an example for `library`, and the modules that the example imports.

    The model's language codes appear only as Python literals, or with Markdown's special characters replaced.
    """
    for module in (normalization, sentences):
        (directory / f"ekd_{module.__name__.rpartition('.')[2]}.py").write_bytes(inspect.getsource(module).encode())
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters["literal"] = ascii
    source, target = (re.sub(r"[^\w-]", "_", language) for language in model.languages)
    vocabulary = model.vocabularies.source
    card = environment.from_string(_TEMPLATE).render(
        library=library,
        source=source,
        target=target,
        language=model.languages[0],
        separator="" if _UNSPACED_LANGUAGE.match(target) else " ",
        is_imported=isinstance(vocabulary, MarianVocabulary),
        code="".join(vocabulary.pieces[token] for token in vocabulary.split_language_code("")[0]),
        architecture=model.architecture,
        weight_count=f"{sum(weight.size for weight in model.weights.values()):,}",
        max_length=model.max_length - 1,
    )
    (directory / "README.md").write_bytes(card.encode())
