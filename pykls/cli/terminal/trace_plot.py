"""Draws what the guard saw and did along one answer."""

from pathlib import Path

from pykls.engine.trace import DecodeTrace
from pykls.evaluation.plot import save_figure
from pykls.guard.cusum import CHANNEL_NAMES


def plot_trace(trace: DecodeTrace, path: Path) -> None:
    from matplotlib.figure import Figure  # an extra

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    scores, statistic, kept = panels = figure.subplots(3, 1, sharex=True)
    steps = range(1, len(trace.findings) + 1)
    by_channel = zip(*(finding.scores for _, finding in trace.findings), strict=True)
    for name, values in zip(CHANNEL_NAMES, by_channel, strict=False):
        scores.plot(steps, values, label=name, linewidth=1)
    scores.set(ylabel="Score", ylim=(-0.03, 1.03))
    statistic.plot(steps, [finding.suspicion for _, finding in trace.findings], color="black")
    statistic.axhline(1, color="grey", linestyle="--", linewidth=1)
    statistic.set(ylabel="Statistic / threshold")
    kept.plot(steps, [length for length, _ in trace.findings], color="black")
    kept.set(ylabel="Tokens in the answer", xlabel="Tokens decoded; those erased are shaded")

    for step, alarm in zip(trace.alarm_steps, trace.alarms, strict=True):
        for panel in panels:
            panel.axvspan(step - alarm.position + alarm.rewound_to, step, color="red", alpha=0.08)
            panel.axvline(step, color="red", linewidth=1)
        kept.annotate(
            alarm.remedy, (step, 0), xytext=(3, 3), textcoords="offset points", rotation=90
        )
    if trace.findings:
        figure.legend(loc="outside upper right", ncols=len(CHANNEL_NAMES))
    save_figure(figure, path)
