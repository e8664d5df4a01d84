"""Compares a run's student with its baselines, and states the conclusion.

The functions take the content of report.json, whose key `verdict` is the conclusion. In that, `rivals` lists the
baselines, and a baseline's `clear` is whether its difference from the student is significant.
"""

import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ensemble_kd_jax.evaluation.bootstrap import MIN_SENTENCE_COUNT, SIGNIFICANCE_LEVEL, get_key_prefix
from ensemble_kd_jax.report.cleaning import describe_cleaning

_OVERLAP_LABELS = {
    "seen_in_train": "Sources also in train",
    "seen_in_monolingual": "Sources also in the monolingual text",
    "seen_in_extra_text": "Sources also in the teachers' monolingual text",
    "seen_in_extra_targets": "References also in the teachers' monolingual text",
    "seen_in_synthetic": "Sources also in a synthetic bitext",
    "seen_in_target_monolingual": "References also in the monolingual text",
    "seen_in_parent_sources": "Sources also in the parent's text",
    "seen_by_parent": "References also in the parent's text",
}
_MAX_OVERLAP_FRACTION = 0.05  # The headline warns if more of the scored sentences are in the training text.
_MIN_GAINS = {"bleu": 0.05, "metric": 0}  # A smaller difference is never significant. In BLEU it prints as 0.0.
# Each baseline's label, and the roles of its systems. The first role that the run has is used.
_BASELINE_ROLES = {
    "the mean teacher": ("teacher", "external_teacher"),
    "the ensemble": ("teacher_ensemble",),
    "the mean SEL student": ("sel_student",),
    "the control": ("control",),
    "training from scratch": ("scratch",),
    "the cold start": ("cold_start",),
    "no language model": ("no_language_model",),
    "the starting model": ("start",),
}
# A student that is significantly below the systems of one of these roles has a mixed result.
_TEACHER_ROLES = ("teacher", "external_teacher", "sel_student")
# The method that a baseline of each role lacks. The run's first baseline with such a role determines the headline.
_METHOD_LABELS = {
    "control": "Distillation",
    "scratch": "Transfer",
    "cold_start": "The hot start",
    "no_language_model": "The language model",
    "start": "Fine-tuning",
}


def get_held_out_splits(report: dict[str, Any]) -> list[str]:
    """Return "valid", followed by "test" if the run has a test set."""
    return [split for split in report["data"] if split != "train"]


def get_student(report: dict[str, Any]) -> str:
    """Return the name of the recipe's student, which is the final model in a report without `student`."""
    return str(report.get("student", report["final"]))


def get_seed_group(role: str, order: str) -> str | None:
    """Return the label shared by the models that differ only in their seed, for the roles that have several."""
    return {"teacher": f"teacher-{order}", "sel_student": "sel", "backward_teacher": "backward"}.get(role)


def get_study_columns(study: dict[str, Any]) -> list[str]:
    """Return the column labels of all rows of `study`, in order of first occurrence."""
    return list(dict.fromkeys(column for row in study["rows"].values() for column in row))


def format_p_value(baseline: dict[str, Any]) -> str:
    """Format the p-value of `baseline`, which is an upper bound if it has several systems."""
    if not baseline["gain"]:
        return "a tie"
    return f"p {'≤' if len(baseline['systems']) > 1 else '='} {baseline['p_value']:.3f}"


def describe_gains(report: dict[str, Any], baselines: list[dict[str, Any]], metric_name: str, digits: int) -> str:
    """Return a sentence on the student's differences from `baselines`."""
    gains = ", ".join(
        f"{baseline['gain']:+.{digits}f} against {baseline['label']} ({format_p_value(baseline)})"
        for baseline in baselines
    )
    return f"{get_student(report)}, {report['verdict']['split']} {metric_name}: {gains}."


def describe_metric_gains(report: dict[str, Any]) -> str:
    """`describe_gains` for the external metric, or an empty string if the run lacks that or a baseline."""
    baselines = report["verdict"].get("metric_rivals")
    return describe_gains(report, baselines, report["metric"]["name"], 4) if baselines else ""


def describe_final_model(report: dict[str, Any]) -> str:
    """Return a sentence on which model is final, and why."""
    final = report["final"]
    if "student" not in report:
        return f"The final model is {final}."
    student = report["student"]
    bleu = {name: system["valid"]["bleu"] for name, system in report["systems"].items()}
    if final == student:
        return (
            f"The final model is {final}: no single model of its architecture and generation order "
            f"exceeds its validation BLEU of {bleu[final]:.2f}."
        )
    return (
        f"The final model is {final}, not {student}: it has the same architecture and generation order, "
        f"and the best validation BLEU ({bleu[final]:.2f} against {bleu[student]:.2f})."
    )


def describe_data(report: dict[str, Any]) -> Iterator[str]:
    """Yield sentences on dropped lines, pretrained teachers, repetitive output, and overlaps of held-out sets."""
    data = report["data"]
    train = data["train"]
    duplicates = f"{train['dropped_duplicates']:,} duplicates, " if "dropped_duplicates" in train else ""
    yield (
        f"Trained on {train['pairs']:,} pairs; dropped {duplicates}{train['dropped_empty']:,} with an empty side "
        f"and {train['dropped_long']:,} too long."
    )
    yield from describe_cleaning(report)
    for name, system in report["systems"].items():
        if "pretrained" in system:
            yield f"{name} is {system['pretrained']}."
    for teacher, counts in report.get("degenerate", {}).items():
        if defect_counts := {defect: count for defect, count in counts.items() if defect != "lines" and count}:
            details = ", ".join(f"{count:,} {defect}" for defect, count in defect_counts.items())
            yield f"Dropped {sum(defect_counts.values()):,} of {counts['lines']:,} lines of {teacher}: {details}."
    splits = get_held_out_splits(report)
    if sample_sizes := [f"{data[split]['pairs']:,} {split} pairs" for split in splits if data[split].get("sampled")]:
        yield (
            f"Held out from the training corpus: {' and '.join(sample_sizes)}, with no source in common with training. "
            "Scores on such a sample are usually higher than on independent text."
        )
    if test_sets := report.get("test_sets"):
        yield f"The test set of the headline and of the systems' scores is the first, {test_sets[0]['name']}."
    last_split = splits[-1]
    pair_count = data[last_split]["pairs"]
    if repetitive_count := report["systems"][report["final"]][last_split].get("looping"):
        yield f"{report['final']} is repetitive on {repetitive_count:,} of {pair_count:,} {last_split} lines."
    for key, label in _OVERLAP_LABELS.items():
        if key in data[splits[0]]:
            details = ", ".join(f"{data[split][key]:,} of {data[split]['pairs']:,} {split}" for split in splits)
            yield f"{label}: {details}."
    if shared_count := data[last_split].get("seen_in_valid"):
        yield f"Test sources also in the validation set: {shared_count:,} of {pair_count:,}."


def build_conclusion(report: dict[str, Any]) -> dict[str, Any]:
    """Compare the student with its baselines on the test set, or on the validation set if there is no test set."""
    split = get_held_out_splits(report)[-1]
    baselines = _compare_with_baselines(report, split)
    seed_scores: dict[str, list[float]] = {}
    for system in report["systems"].values():
        if group := get_seed_group(system["role"], system["order"]):
            seed_scores.setdefault(group, []).append(system[split]["bleu"])
    return {
        "split": split,
        "headline": _format_headline(report, baselines, split)
        + _describe_early_stops(report, baselines)
        + _describe_training_overlap(report["data"][split], split)
        + _describe_validation_overlap(report["data"]),
        "rivals": baselines,
        **({"metric_rivals": _compare_with_baselines(report, split, "metric")} if "metric" in report else {}),
        "seeds": {group: scores for group, scores in seed_scores.items() if len(scores) > 1},
    }


def _select_baseline_systems(report: dict[str, Any], role: str) -> list[str]:
    """Return the names of the systems with `role`, other than the student. Left-to-right ones take precedence."""
    systems = report["systems"]
    names = [name for name, system in systems.items() if system["role"] == role and name != report["student"]]
    if role in _METHOD_LABELS and len(names) > 1:
        return [max(names, key=lambda name: systems[name]["valid"]["bleu"])]
    if role in ("teacher", "teacher_ensemble"):
        names = [name for name in names if systems[name]["order"] == "l2r"] or names
    if role == "teacher_ensemble":
        # An ensemble that adds external teachers follows that of the trained teachers of its order.
        return [name for name in names if systems[name]["order"] == systems[names[0]]["order"]][-1:]
    return names


def _compare_with_baselines(report: dict[str, Any], split: str, metric: str = "bleu") -> list[dict[str, Any]]:
    """Return a record per baseline. A difference from several systems is significant only if that from each is."""
    scores = {name: system[split] for name, system in report["systems"].items()}
    has_enough_sentences = report["data"][split]["pairs"] >= MIN_SENTENCE_COUNT
    role_counts = Counter(system["role"] for system in report["systems"].values())
    baselines = []
    for label, roles in _BASELINE_ROLES.items():
        names = next(filter(None, (_select_baseline_systems(report, role) for role in roles)), None)
        if not names or (report["recipe"] == "baseline" and "start" not in roles):
            continue
        gains = [scores[report["student"]][metric] - scores[name][metric] for name in names]
        p_value = max(scores[name][f"{get_key_prefix(metric)}p_value"] for name in names)
        # This also excludes a tie: earlier releases stored the smallest p-value for identical outputs.
        has_consistent_gain = min(gains) > _MIN_GAINS[metric] or max(gains) < -_MIN_GAINS[metric]
        role = report["systems"][names[0]]["role"]
        # The label would be ambiguous among several controls, and a SEL student may have any name, such as `cheap`.
        is_named = role == "sel_student" or (role in _METHOD_LABELS and role_counts[role] > 1)
        baselines.append(
            {
                "label": label if len(names) > 1 else names[0] if is_named else label.replace("mean ", ""),
                "role": role,
                "systems": names,
                "gain": statistics.mean(gains),
                "p_value": p_value,
                "clear": has_enough_sentences and p_value < SIGNIFICANCE_LEVEL and has_consistent_gain,
            }
        )
    return baselines


def _find_primary_baseline(baselines: list[dict[str, Any]]) -> dict[str, Any] | None:
    return next((baseline for baseline in baselines if baseline["role"] in _METHOD_LABELS), None)


def _format_headline(report: dict[str, Any], baselines: list[dict[str, Any]], split: str) -> str:
    if report["recipe"] == "baseline" and not baselines:
        return "This run has teachers and no student."
    primary = _find_primary_baseline(baselines)
    if not primary:
        return "Inconclusive: the run has no baseline to compare with (keys control, transfer.compare)."
    method = _METHOD_LABELS[primary["role"]]
    gain = primary["gain"]
    difference = f"{report['student']} is {abs(gain):.1f} BLEU {'above' if gain >= 0 else 'below'} {primary['label']}"
    if report["data"][split]["pairs"] < MIN_SENTENCE_COUNT:
        return f"Inconclusive: {difference}, but a significance test needs {MIN_SENTENCE_COUNT} {split} sentences."
    if _is_mostly_degenerate(report.get("degenerate", {})):
        return f"Inconclusive: {difference}, but most of the teachers' translations were degenerate and were dropped."
    if not primary["clear"]:
        return f"No significant difference: {difference}, which may be chance."
    if gain < 0:
        return f"{method} lowered BLEU: {difference}."
    for baseline in baselines:
        if baseline["role"] in _TEACHER_ROLES and baseline["clear"] and baseline["gain"] < 0:
            return f"Mixed result: {difference}, but {-baseline['gain']:.1f} below {baseline['label']}."
    return f"{method} improved BLEU: {difference}."


def _is_mostly_degenerate(counts_by_teacher: dict[str, dict[str, int]]) -> bool:
    """Whether over half of all teachers' lines were dropped. Only a smoke test continues after that."""
    totals = sum(map(Counter, counts_by_teacher.values()), Counter[str]())
    line_count = totals.pop("lines", 0)
    return 2 * totals.total() > line_count


def _describe_early_stops(report: dict[str, Any], baselines: list[dict[str, Any]]) -> str:
    """Name the systems of the headline that trained for fewer steps than planned."""
    primary = _find_primary_baseline(baselines)
    systems = {name: report["systems"][name] for name in (report["student"], *primary["systems"])} if primary else {}
    return "".join(
        f" {name} stopped early, at step {system['steps']:,} of {system['max_steps']:,}."
        for name, system in systems.items()
        if system.get("steps") != system.get("max_steps")
    )


def _describe_training_overlap(counts: dict[str, int], split: str) -> str:
    overlap_count = max(counts.get(key, 0) for key in _OVERLAP_LABELS)
    pair_count = counts["pairs"]
    if overlap_count <= _MAX_OVERLAP_FRACTION * pair_count:
        return ""
    return (
        f" {overlap_count:,} of the {pair_count:,} {split} sentences are in the training text, which inflates scores."
    )


def _describe_validation_overlap(data: dict[str, Any]) -> str:
    # The validation set selects checkpoints and the final model, so test scores on its sentences are optimistic.
    shared_count = data.get("test", {}).get("seen_in_valid")
    if not shared_count:
        return ""
    test_count = data["test"]["pairs"]
    if shared_count == test_count == data["valid"]["pairs"]:
        return " The test set is the validation set, which selected the models, so its scores are not independent."
    return f" The validation set, which selected the models, has {shared_count:,} of the {test_count:,} test sentences."


def assess_complementarity(rows: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Conclude whether two orders are complementary, from a 2x2 table of students (rows) by teachers (columns)."""
    bleu = [[cell["bleu"] for cell in row.values()] for row in rows.values()]
    is_complementary = bleu[0][1] > bleu[0][0] and bleu[1][0] > bleu[1][1]
    if is_complementary:
        conclusion = "Complementary: each student scores higher with the other order's teacher."
    else:
        conclusion = "Not shown to be complementary: a student scores at least as high with its own order's teacher."
    return {"complementary": is_complementary, "verdict": conclusion}
