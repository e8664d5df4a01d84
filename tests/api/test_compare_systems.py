"""`ekd compare` and `compare_systems`, and the external metric in them and in `ekd evaluate`."""

import gzip
import json
import shlex
import statistics
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from ensemble_kd_jax import UserError, compare_systems
from ensemble_kd_jax.api import inference
from ensemble_kd_jax.data import text

# As comet-score 2.2.7 reads its files and prints its scores.
COMET_LIKE_SCRIPT = """
import sys
flags = dict(zip(sys.argv[1::2], sys.argv[2::2]))
columns = [open(flags[flag], encoding="utf-8").readlines() for flag in ("-s", "-t", "-r")]
for index, (source, hypothesis, reference) in enumerate(zip(*columns, strict=True)):
    print(f"{flags['-t']}\\tSegment {index}\\tscore: {len(hypothesis) - len(reference) + len(source) / 100:.4f}")
print(f"{flags['-t']}\\tscore: 0.5000")
"""


def build_python_command(script, arguments=""):
    return f"{shlex.join([sys.executable, '-Sc', script])} {arguments}"


def assert_matches_sacrebleu(comparison, outputs, references, language):
    metrics = {"BLEU": BLEU(trg_lang=language, references=references), "chrF2": CHRF(references=references)}
    _, results = PairedTest([(str(index), lines) for index, lines in enumerate(outputs)], metrics, None, "bs")()
    keys = {"BLEU": ("bleu", "interval", "p_value"), "chrF2": ("chrf", "chrf_interval", "chrf_p_value")}
    for name, metric_keys in keys.items():
        for record, result in zip([comparison["baseline"], *comparison["systems"]], results[name], strict=True):
            expected = [result.score, result.ci, result.p_value]
            assert [record[key] for key in metric_keys] == pytest.approx(expected, abs=1e-4)
    assert comparison["signature"] == str(metrics["BLEU"].get_signature())


@pytest.fixture
def texts(pairs):
    sources, references = map(list, zip(*pairs[:60], strict=True))
    return {
        "source": sources,
        "references": references,
        "baseline": [line.partition(" ")[2] if index % 2 else line for index, line in enumerate(references)],
        "system": [line.rpartition(" ")[0] if index % 3 else line for index, line in enumerate(references)],
    }


def write_flags(texts, directory):
    for name, lines in texts.items():
        (directory / name).write_bytes(text.encode_lines(lines))
    return [*(f"--{name}={directory / name}" for name in texts), "--language=de"]


@pytest.mark.parametrize("language", ["de", pytest.param("zh", marks=pytest.mark.long)])
def test_wmt22_results_equal_sacrebleus_paired_bootstrap(ekd, shared_data_directory, language):
    names = {"baseline": "hyp-Online-W", "system": "hyp-Online-B", "references": "ref-A"}
    paths = {
        flag: shared_data_directory / f"wmt22-systems/en-{language}/{name}.{language}.gz"
        for flag, name in names.items()
    }
    output = ekd("compare", *(f"--{flag}={path}" for flag, path in paths.items()), f"--language={language}", "--json")
    *outputs, references = (gzip.decompress(path.read_bytes()).decode().split("\n")[:-1] for path in paths.values())
    assert_matches_sacrebleu(json.loads(output), outputs, [references], language)


def test_several_systems_and_references_from_lists_and_files(texts, tmp_path):
    outputs = [texts["baseline"], texts["system"], ["", *texts["baseline"][1:]]]
    references = [
        [None if index % 4 else f"Ja, {line}" for index, line in enumerate(texts["system"])],
        texts["references"],
    ]
    path = tmp_path / "system.gz"
    path.write_bytes(gzip.compress("\r\n".join([*outputs[1], "", ""]).encode("utf-8-sig")))
    comparison = compare_systems(outputs[0], path, outputs[2], references=references, language="de")
    assert_matches_sacrebleu(comparison, outputs, references, "de")
    assert [system["name"] for system in comparison["systems"]] == [str(path), "system 2"]


def test_only_a_real_difference_on_enough_lines_is_marked_significant(ekd, texts, tmp_path):
    del texts["source"]
    texts["system"] = texts["references"]
    flags = [*write_flags(texts, tmp_path), f"--system={tmp_path / 'baseline'}"]
    _, _, better_row, identical_row, *_ = ekd("compare", *flags).splitlines()
    assert better_row.count("0.001*") == identical_row.count("+0.00  1.000") == 2
    write_flags({name: lines[1:2] for name, lines in texts.items()}, tmp_path)
    output = ekd("compare", *flags)
    assert "inconclusive" in output and "*" not in output


def test_a_model_translates_the_source(ekd, texts, tmp_path, monkeypatch):
    class DictionaryModel:
        def translate(self, lines):
            return [texts["system"][texts["source"].index(line)] for line in lines]

    monkeypatch.setattr(inference, "load", {str(tmp_path): DictionaryModel()}.get)
    flags = [*write_flags(texts, tmp_path), f"--system={tmp_path}"]
    file_record, model_record = json.loads(ekd("compare", *flags, "--json"))["systems"]
    assert model_record == file_record | {"name": str(tmp_path)}
    assert "requires the text to translate: --source" in ekd("compare", *flags[1:], fails=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: lines[1:], "system has 59 lines"),
        (lambda lines: ["translation", *lines], "is a header row"),
        (lambda lines: [f"<seg>{line}</seg>" for line in lines], "expected one plain sentence per line"),
    ],
)
def test_files_are_checked_as_by_evaluate(ekd, texts, tmp_path, change, message):
    assert message in ekd("compare", *write_flags(texts | {"system": change(texts["system"])}, tmp_path), fails=True)


def test_lists_of_unequal_length_are_rejected(texts):
    with pytest.raises(UserError, match="59 in the system 1 and 60 in the references 1"):
        compare_systems(texts["baseline"], texts["system"][1:], references=texts["references"], language="de")


def test_the_page_starts_with_the_largest_difference_and_keeps_text_as_text(ekd, texts, tmp_path):
    texts["references"][7] = texts["system"][7] = "<script>x</script> {{ 1 }} & y"
    flags = write_flags(texts, tmp_path)
    ekd("compare", *flags, f"--page={tmp_path / 'page.html'}")
    parser = HTMLParser()
    parts = []
    parser.handle_data = parts.append
    parser.feed(page := (tmp_path / "page.html").read_text(encoding="utf-8"))
    assert next(part for part in parts if part.startswith("line ")) == "line 8"
    assert "".join(parts).count(texts["system"][7]) == 2 and "<script" not in page
    assert ".html file" in ekd("compare", *flags, f"--page={tmp_path / 'system'}", fails=True)


def test_comet_output_joins_evaluate_and_the_bootstrap(ekd, texts, tmp_path):
    texts["system"][3] = f"$(touch {tmp_path}/created) \r {{sources}}\u2028'"
    flags = write_flags(texts, tmp_path)
    metric = "--metric=" + build_python_command(COMET_LIKE_SCRIPT, "-s {sources} -t {hypotheses} -r {references}")
    rows = zip(texts["source"], texts["system"], texts["references"], strict=True)
    scores = [len(hypothesis) - len(reference) + (len(source) + 1) / 100 for source, hypothesis, reference in rows]
    (record,) = json.loads(ekd("compare", *flags, metric, "--json"))["systems"]
    assert record["metric"] == pytest.approx(statistics.mean(scores))
    assert record["metric_interval"] == pytest.approx(1.96 * np.std(scores) / len(scores) ** 0.5, rel=0.15)
    assert 0 < record["metric_p_value"] < 1
    command = ["evaluate", f"--hypotheses={tmp_path / 'system'}", flags[1], flags[-1], metric]
    assert json.loads(ekd(*command, flags[0], "--json"))["metric"] == pytest.approx(record["metric"])
    assert "requires --source" in ekd(*command, fails=True)
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-metric", "cannot start .* Install no-such-metric"),
        (build_python_command("raise SystemExit('no model')"), "exit status 1.\n  no model"),
        (build_python_command("print(1)"), "printed 1 scores for 120 hypotheses"),
        (build_python_command("print('1\\n' * 119 + 'nan')"), "printed nan for the hypothesis"),
        (build_python_command("print('1\\n0,5')"), "printed '0,5' in line 2"),
        ("score {hyp} {references}", "It requires {hypotheses}"),
        ("score {hypotheses} | cut -f2", "runs without a shell"),
        ("score 'a", "No closing quotation"),
        ("", "is empty"),
    ],
)
def test_a_broken_metric_is_a_user_error(texts, command, message):
    with pytest.raises(UserError, match=message):
        compare_systems(texts.pop("baseline"), texts.pop("system"), **texts, language="de", metric=command)
