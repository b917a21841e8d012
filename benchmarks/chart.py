"""A run's rates as a chart: for each workload, us against its fastest peer."""

from collections.abc import Mapping
from pathlib import Path

TITLES = {
    "resnet_v2": "torchvision's ResNet",
    "deit": "timm's DeiT",
    "simclr": "SimCLR",
    "dino": "DINO",
    "rt_detr": "RT-DETR",
    "mosaic": "Mosaic",
    "sdxl": "SDXL",
    "llava": "LLaVA",
    "qwen2_vl": "Qwen2-VL",
    "imagenet": "crop and flip",
}
_BARS = {"ours": ("cache=False", "#e8a33d"), "ours, cached": ("cached", "#2b6cb0")}


def draw(rates: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """`rates` are by workload and contender."""
    from matplotlib.figure import Figure

    peers = {
        name: max(own.keys() - {key for key in own if key.startswith("ours")}, key=own.get)
        for name, own in rates.items()
    }
    figure = Figure((8, 1 + 0.5 * len(rates)), layout="constrained")
    axes = figure.subplots()
    for number, (contender, (label, colour)) in enumerate(_BARS.items()):
        ratios = [own.get(contender, 0) / own[peers[name]] for name, own in rates.items()]
        bars = axes.barh([at + 0.4 * number - 0.2 for at in range(len(rates))], ratios, 0.38, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="grey", linewidth=1, zorder=0)
    axes.set_yticks(range(len(rates)), [f"{TITLES.get(name, name)}\nagainst {peers[name]}" for name in rates])
    axes.set_xlabel("samples a second, as a multiple of the fastest peer's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=120)
