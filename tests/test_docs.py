import re
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format

import teletensor as tt
from teletensor._wire import worker_pb2 as pb
from tests.support.raw_client import Client

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_examples_run(page, cluster, monkeypatch, data_root):
    opened = []
    monkeypatch.chdir(data_root)

    def local(
        workers=1, data_root=None, threads=None, **options
    ):  # The shared workers, to save starting more.
        opened.append(tt.connect(cluster[:1] * workers, **options))
        return opened[-1]

    monkeypatch.setattr(tt, "local", local)
    try:
        exec(compile("".join(blocks(page, "python")), page.name, "exec"), {"__name__": "__main__"})
        assert sum(context.stats().ops for context in opened) > 0
    finally:
        for context in opened:
            context.close()


def test_the_protocols_example_batch(cluster):
    (text,) = blocks(ROOT / "docs" / "protocol.md", "textproto")
    with Client(cluster[0]) as client:
        client.queues[-1].put(text_format.Parse(text, pb.Batch()))
        answer = next(reply.answers[0] for reply in client.replies if reply.answers)
    assert np.frombuffer(answer.value.data, "<f4") == -2


def prose(page):
    """The page without its code blocks, whose comments would look like headings."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """The anchor that GitHub gives each heading of the page."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {link}"
            if anchor:
                assert anchor in anchors(target), f"{page.name}: {link}"
