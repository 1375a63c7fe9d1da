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

    def local(workers=1, data_root=None, **options):  # The shared workers, to save starting more.
        opened.append(tt.connect(cluster[:1] * workers, **options))
        return opened[-1]

    monkeypatch.setattr(tt, "local", local)
    try:
        exec(compile("".join(blocks(page, "python")), page.name, "exec"), {})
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


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
