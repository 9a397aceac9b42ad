"""Tensor-parallel groups against the unsplit model, as KL divergence over a whole text."""

import tempfile
from pathlib import Path

from benchmarks.common import finish, report
from tests.support import engine, groups, models
from tests.support.engine import kl_divergence
from tests.support.groups import LAYOUTS


def main():
    ids = groups.smollm_ids()

    def divergences(path, **options):
        return [kl_divergence(exact, groups.logits(path, ids, *layout, **options)) for layout in LAYOUTS.values()]

    print(f"{len(ids)} tokens; {', '.join(LAYOUTS)}")
    with tempfile.TemporaryDirectory() as folder:
        file = groups.smollm_as("F32", Path(folder))
        exact = engine.logits(file, ids, decoded=2)
        found = divergences(file)
        report("F32, against the unsplit model", ", ".join(f"{each:.0e}" for each in found), max(found) < 1e-4)
        sources = [(f"a {kind} GGUF", groups.smollm_as(kind, Path(folder)), "Full") for kind in ("Q8_0", "Q4_0")]
        for name, path, weights in [*sources, ("BF16 made Int8", models.download(), "Int8")]:
            unsplit = kl_divergence(exact, engine.logits(path, ids, weights=weights, decoded=2))
            ratios = [each / unsplit for each in divergences(path, weights=weights)]
            figure = ", ".join(f"{ratio:.2f}" for ratio in ratios)
            report(f"{name}, against float32, over the unsplit model's {unsplit:.2g}", figure, max(ratios) < 1.2)
    for links in ("Int8", "Int4"):
        found = divergences(models.download(), links=links)
        report(f"every all-reduce at {links}, against float32", ", ".join(f"{each:.2g}" for each in found))
    finish()


if __name__ == "__main__":
    main()
