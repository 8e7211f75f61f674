"""Copies that become blobs share huge pages, and are still freed independently."""

import numpy as np
import pytest

import mlir_weights as mw
from support import BF16, assert_same, create_context, run_python


@pytest.mark.parametrize("alignment", [None, 4096, 1 << 21])
def test_copy_is_intact_after_adjacent_copies_are_freed(host, alignment):
    rng = np.random.default_rng(0)
    sizes = [1, 8191, 8192, 8193, 300_001, 1 << 20, 5_000_003] * 4
    sources = [rng.random(size, np.float32) for size in sizes]
    context = create_context(host)
    views = [
        mw.view(mw.resource(source, "w", dtype="bf16", alignment=alignment, context=context))
        for source in sources
    ]
    assert {view.data_ptr % (alignment or 64) for view in views} == {0}
    del context, views[::2], sources[::2]
    for view, source in zip(views, sources, strict=True):
        assert_same(view, source.astype(BF16))


@pytest.mark.unsanitized
def test_copy_retains_only_its_own_pages(host):
    run_python(
        """
        source, context = np.ones(150_001, "f4"), create_context(sys.argv[1])
        convert = lambda: mw.resource(source, "w", dtype="bf16", context=context)
        convert()
        before = read_status_mib("RssAnon")
        views = [mw.view(convert()) for _ in range(700)]
        assert 195 < read_status_mib("RssAnon") - before < 215  # They have 200 MiB.
        views, context = views[::20], None
        assert read_status_mib("RssAnon") - before < 20
        """,
        host,
    )
