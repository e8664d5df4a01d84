"""Derives a pretrained model's language codes, task prefix or prompt from the corpus's languages."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from babel import Locale
from babel.core import get_global

from ensemble_kd_jax.data.languages import get_primary_code
from ensemble_kd_jax.errors import UserError

DEFAULT_PROMPT = (
    "Translate this text from {source_language} into {target_language}. Reply with the translation only.\n\n{text}"
)
_LANGUAGE_KEYS = ("data.source", "data.target")
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
# By tokenizer class: the pattern of its language tokens, and the argument of `generate` for the target's token.
_LANGUAGE_TOKENS = {
    "NllbTokenizer": (r"([a-z]{3}_[A-Z][a-z]{3})", "forced_bos_token_id"),
    "M2M100Tokenizer": (r"__([a-z]{2,3})__", "forced_bos_token_id"),
    "MBart50Tokenizer": (r"([a-z]{2}_[A-Z]{2})", "forced_bos_token_id"),
    "MBartTokenizer": (r"([a-z]{2}_[A-Z]{2})", "decoder_start_token_id"),
}
_PREFIX_TOKENS = (r">>(\w+)<<", r"▁?<2([a-z]{2,3}(?:_\w+)?)>")  # Marian's and MADLAD's.


class ModelDescription(NamedTuple):
    """What a model's config and tokenizer say about its input."""

    config: Mapping[str, Any]
    tokenizer_class: str
    tokens: Collection[str]
    has_chat_template: bool = False
    languages: tuple[str | None, str | None] = (None, None)  # Those of a Marian model.


class InputFormat(NamedTuple):
    template: str = "{text}"
    source_code: str = ""  # The tokenizer's `src_lang`.
    target_token: str = ""
    target_argument: str = ""  # The argument of `generate` that takes the id of `target_token`.

    def format_text(self, text: str) -> str:
        return self.template.replace("{text}", text)


def build_input_format(
    model: ModelDescription, languages: tuple[str, str], prompt: str = "", prefix: str = ""
) -> InputFormat:
    """Return how to make `model` translate `languages`. `prompt` and `prefix` are the `teachers` keys.

    Raises:
        UserError: The model does not have one of the languages. The message continues the model's name.
    """
    if not model.config.get("is_encoder_decoder"):
        if not (prompt or model.has_chat_template):
            raise UserError(
                "is neither a sequence-to-sequence model nor a chat model. "
                "If it was trained to complete a translation prompt, set teachers.prompt."
            )
        return InputFormat(render_prompt(prompt or DEFAULT_PROMPT, languages))
    template = f"{prefix} {{text}}" if prefix else ""
    if language_tokens := _LANGUAGE_TOKENS.get(model.tokenizer_class.removesuffix("Fast")):
        pattern, argument = language_tokens
        tokens = _find_language_tokens(model.tokens, pattern)
        source, target = (_require_code(tag, key, tokens) for tag, key in zip(languages, _LANGUAGE_KEYS, strict=True))
        return InputFormat(template or "{text}", source, tokens[target], argument)
    return InputFormat(template or _find_prefix(model, languages) + "{text}")


def _find_prefix(model: ModelDescription, languages: tuple[str, str]) -> str:
    """Return the text that selects the target language, which is empty for a model of one language pair."""
    source, target = languages
    for tag, key, code in zip(languages, _LANGUAGE_KEYS, model.languages, strict=True):
        # Marian also names groups of languages, such as mul and ROMANCE.
        if code and code != "mul" and _find_language_name(code) and not _is_same_macrolanguage(tag, code):
            raise UserError(f"translates {'-'.join(map(str, model.languages))}, but {key}={tag}.")
    for pattern in _PREFIX_TOKENS:
        tokens = _find_language_tokens(model.tokens, pattern)
        if len(tokens) > 1:
            return tokens[_require_code(target, "data.target", tokens)].lstrip("▁") + " "
    prefixes = {
        match.groups(): parameters.get("prefix") or ""
        for task, parameters in (model.config.get("task_specific_params") or {}).items()
        if (match := re.fullmatch(r"translation_(\w+)_to_(\w+)", task))
    }
    for (task_source, task_target), prefix in prefixes.items():
        if select_code(source, [task_source]) and select_code(target, [task_target]):
            return str(prefix)
    if prefixes:
        raise UserError(
            f"translates {', '.join(map('-'.join, prefixes))}, but data.source={source} and data.target={target}. "
            "If it was also trained on this pair, set teachers.prefix to its task prefix."
        )
    return ""


def _find_language_tokens(tokens: Collection[str], pattern: str) -> dict[str, str]:
    """Map the language codes that `pattern` captures to their tokens."""
    return {match[1]: match[0] for match in map(re.compile(pattern).fullmatch, sorted(tokens)) if match}


def _require_code(tag: str, key: str, codes: Collection[str]) -> str:
    if code := select_code(tag, codes):
        return code
    similar_codes = [code for code in codes if code[0] == tag[:1].lower()] or list(codes)
    raise UserError(f"has no language code for {key}={tag}. Its codes include {', '.join(similar_codes[:40])}.")


def select_code(tag: str, codes: Collection[str]) -> str | None:
    """Return the code for the language and script of `tag`, as zho_Hant for zh-TW, or None if there is none."""
    language, script, region = _expand_tag(tag)
    matches = [code for code in codes if _expand_tag(code)[:2] == (language, script)]
    return max(
        matches,
        key=lambda code: (get_primary_code(code) == get_primary_code(tag), _expand_tag(code)[2] == region, -len(code)),
        default=None,
    )


def _is_same_macrolanguage(first: str, second: str) -> bool:
    return _expand_tag(first)[0] == _expand_tag(second)[0]


def _expand_tag(tag: str) -> tuple[str, str, str]:
    """Return the canonical language, script and region of `tag`, with CLDR's defaults for those that it omits."""
    code, *subtags = re.split("[-_]", tag)
    language = get_global("language_aliases").get(code.lower(), code.lower()).partition("_")[0]
    language = "nb" if language == "no" else language  # Models write Norwegian as Bokmål.
    script = next((subtag.title() for subtag in subtags if len(subtag) == 4), "")
    region = next((subtag.upper() for subtag in subtags if len(subtag) != 4), "")
    likely_subtags = get_global("likely_subtags")
    likely_tag = likely_subtags.get(f"{language}_{region}") or likely_subtags.get(language, "__")
    _, likely_script, likely_region = likely_tag.split("_")
    return language, script or likely_script, region or likely_region


def _find_language_name(tag: str) -> str | None:
    """Return the English name of `tag`, with its script and region if they are not the language's defaults."""
    english = Locale("en")
    language, script, region = _expand_tag(tag)
    _, default_script, default_region = _expand_tag(language)
    qualifiers = [
        english.scripts.get(script) if script != default_script else None,
        english.territories.get(region) if region != default_region else None,
    ]
    name = english.languages.get(language)
    return f"{name} ({', '.join(filter(None, qualifiers))})" if name and any(qualifiers) else name


def validate_prompt(prompt: str) -> None:
    placeholders = set(_PLACEHOLDER.findall(prompt))
    if "text" not in placeholders or placeholders - {"text", "source_language", "target_language"}:
        raise UserError(
            f"teachers.prompt={prompt!r} must contain {{text}}. "
            "Its only other placeholders are {source_language} and {target_language}."
        )


def render_prompt(prompt: str, languages: tuple[str, str]) -> str:
    """Replace the language placeholders of `prompt` with English names, and \\n with a line break."""
    for tag, key in zip(languages, _LANGUAGE_KEYS, strict=True):
        placeholder = f"{{{key.removeprefix('data.')}_language}}"
        if placeholder in prompt:
            if not (name := _find_language_name(tag)):
                raise UserError(
                    f"needs a language name for its prompt, but {key}={tag} is not a known language code. "
                    f"Correct it, or write the name in teachers.prompt instead of {placeholder}."
                )
            prompt = prompt.replace(placeholder, name)
    return prompt.replace("\\n", "\n")
