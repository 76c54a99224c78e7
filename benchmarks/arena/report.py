"""The arena's tables and its picture."""

import math

from benchmarks.arena import handlers
from benchmarks.arena.cells import Cell
from benchmarks.arena.contenders import CONTENDERS, HEDGEROW, SETTINGS
from benchmarks.arena.scenes import NOISE, SCENES
from benchmarks.support import IMAGES, print_table, pyplot

PROTOCOLS = {"http": "HTTP", "grpc": "gRPC"}
# A cell is marked if one of its event loops was held up for more than this share of the run.
_STARVED = 0.1
_PLOTTED = ("errors-30", "replica-503", "batch", "restart", "overload-2", "outage", "tenants", "no-return")
_COLOURS = {
    HEDGEROW: "#007a5a",
    "httpx-retries": "#d55e00",
    "stamina": "#e69f00",
    "tenacity": "#cc79a7",
    "urllib3": "#56b4e9",
    "grpcio": "#555555",
}


def _name(contender):
    return "Hedgerow" if contender == HEDGEROW else contender


def misses(scene, result):
    goal = scene.goal
    missed = {
        "success": result["success"] < goal.success,
        "load": result["load"] > goal.load,
        "time": result["seconds"] > goal.seconds,
        "p90": result["p90"] >= goal.p90,
        "delay": goal.undelayed and result["p99"] > scene.work + NOISE,
    }
    return [name for name in missed if missed[name]]


def _figure(cell, result):
    if result is None:
        return ""
    goal = cell.scene.goal
    # Rounded down, so that 100% means every call.
    text = f"{math.floor(result['success'] * 1000 + 1e-9) / 10:g}% at {result['load']:.2f}x"
    if goal.seconds < math.inf:
        text += f", in {result['seconds']:.1f} s"
    if goal.p90 < math.inf:
        text += f", p90 {1000 * result['p90']:.0f} ms"
    if goal.undelayed:
        text += f", p99 {1000 * result['p99']:.0f} ms"
    if result["stalled"] > _STARVED:
        text += " †"
    if cell.contender == HEDGEROW:
        missed = misses(cell.scene, result)
        text += f": **missed** ({', '.join(missed)})" if missed else " ✓"
    return text


def best_peer(scene, protocol, results):
    """The one with the most success, or of those within a point of that, the least load."""
    scene = next(each for each in SCENES if each.name == scene.name.removesuffix("-limit"))
    peers = {
        cell.contender: result
        for cell, result in results.items()
        if cell[:2] == (scene, protocol) and cell.contender != HEDGEROW
    }
    most = max((result["success"] for result in peers.values()), default=0)
    close = [name for name, result in peers.items() if result["success"] >= most - 0.01]
    return min(close, key=lambda name: peers[name]["load"], default=None)


def print_settings(results):
    used = {cell.contender for cell in results}
    rows = [(_name(name), *settings) for name, settings in SETTINGS.items() if name in used]
    print_table(["Client", "Settings", "Where more than 2 s is allowed"], rows)


def print_scenes(results):
    for protocol, title in PROTOCOLS.items():
        ran = [cell for cell in results if cell.protocol == protocol and cell.scene in SCENES]
        names = [name for name in CONTENDERS[protocol] if any(cell.contender == name for cell in ran)]
        rows = []
        for scene in filter({cell.scene for cell in ran}.__contains__, SCENES):
            cells = [Cell(scene, protocol, name) for name in names]
            rows.append([scene.title, scene.goal, *(_figure(cell, results.get(cell)) for cell in cells)])
        if rows:
            print_table([f"Over {title}", "Must reach", *map(_name, names)], rows)


def print_variations(cells, results):
    """In the order of `cells`, with a row for each variation."""
    rows = {}
    for cell in cells:
        scene = cell.scene
        row = rows.setdefault(
            cell[:2], [f"{scene.title}, {PROTOCOLS[cell.protocol]}", scene.variation, "", ""]
        )
        if cell.contender == HEDGEROW:
            row[2] = _figure(cell, results[cell])
        else:
            row[3] = f"{cell.contender}: {_figure(cell, results[cell])}"
    if rows:
        print_table(["Trouble", "Variation", "Hedgerow", "The best peer"], rows.values())


def print_handlers(results):
    scene, rows = handlers.SCENE, []
    for cell in sorted(cell[1:] for cell in results if cell.scene == scene):
        result = results[Cell(scene, *cell)]
        waiting = result["most_waiting"] / scene.rate
        used = result["served"] / (scene.quota * scene.calls / scene.rate)
        met = waiting <= handlers.MOST_WAITING and used >= handlers.LEAST_QUOTA_USED
        verdict = "" if cell[1] != HEDGEROW else "✓" if met else "**missed**"
        figures = [result["most_waiting"], f"{waiting:.1f} s", f"{used:.1%}", f"{result['load']:.2f}x"]
        starved = " †" * (result["stalled"] > _STARVED)
        rows.append([f"{_name(cell[1])}, {PROTOCOLS[cell[0]]}{starved}", *figures, verdict])
    if rows:
        goal = f"At most {handlers.MOST_WAITING:g} s, and {handlers.LEAST_QUOTA_USED:.0%}"
        print_table([scene.title, "Most threads waiting", "In arrivals", "Quota used", "Load", goal], rows)


def print_notes(results):
    print(f"{len(results)} cells used {sum(each['cpu'] for each in results.values()):.0f} s of CPU.\n")
    if any(result["stalled"] > _STARVED for result in results.values()):
        print(f"† Its callers or its server were short of CPU for more than {_STARVED:.0%} of the run.\n")


def plot(results, path=IMAGES / "arena.png"):
    plt = pyplot()
    figure, panels = plt.subplots(2, 4, figsize=(10, 5.8), sharex=True, sharey=True, layout="constrained")
    markers = {"http": "o", "grpc": "^"}
    for name, axes in zip(_PLOTTED, panels.flat, strict=True):
        scene = next(scene for scene in SCENES if scene.name == name)
        for cell, result in results.items():
            if cell.scene == scene:
                ours = cell.contender == HEDGEROW
                axes.scatter(
                    result["load"],
                    100 * result["success"],
                    s=150 if ours else 55,
                    marker=markers[cell.protocol],
                    color=_COLOURS[cell.contender],
                    edgecolors="white",
                    linewidths=0.6,
                    zorder=2 if ours else 3,
                )
        axes.set(xscale="log", xlim=(0.8, 14), ylim=(-9, 109))
        axes.set_xticks([1, 2, 5, 10], ["1x", "2x", "5x", "10x"])
        axes.set_title(
            scene.title.replace(", ", ",\n").replace(" always", "\nalways").replace(" and", "\nand"), size=11
        )
        axes.minorticks_off()
        axes.grid(color="0.92")
        axes.set_axisbelow(True)
    figure.supxlabel("Requests at the server for each call (left is better)")
    figure.supylabel("Calls that succeed (%)")
    keys = [(_name(name), "s", colour) for name, colour in _COLOURS.items()]
    keys += [(PROTOCOLS[protocol], marker, "0.7") for protocol, marker in markers.items()]
    handles = [plt.Line2D([], [], ls="", marker=m, ms=9, color=c, label=label) for label, m, c in keys]
    figure.legend(
        handles=handles,
        loc="outside upper center",
        ncols=8,
        frameon=False,
        fontsize=11,
        handletextpad=0,
        columnspacing=1,
    )
    figure.savefig(path)
