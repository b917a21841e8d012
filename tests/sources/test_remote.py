import logging
import traceback
import weakref

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torchvision.transforms import v2

from datamodules import DataError, ManifestDataModule, WebDatasetDataModule
from datamodules.loading import read_ahead
from datamodules.system import retry
from datamodules.table import remote
from tests.data import PLAIN, TO_FLOAT, ids, jpeg, pixels, tar
from tests.servers import http_server, s3_server
from tests.training import SaveAfter, fit, in_step_order, on_ranks, succeeded

OPTIONS = {"image_size": 16, "batch_size": 8, "val_split": 0, "cache": False}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("bucket")
    for shard in range(3):
        images = [jpeg(50 * shard + n, (120, 90)) for n in range(50)]
        tar(
            root / f"{shard}.tar",
            [each for n in range(50) for each in ((f"{n}.jpg", images[n]), (f"{n}.cls", str(n % 3)))],
        )
        pq.write_table(pa.table({"image": images, "label": [n % 3 for n in range(50)]}), root / f"{shard}.parquet", 10)
    tar(root / "packed.tgz", {"0.jpg": jpeg(0)}, "w:gz")
    return root


@pytest.fixture(autouse=True)
def _small_blocks_and_short_pauses(monkeypatch):
    monkeypatch.setattr(remote, "_SMALLEST_BLOCK", 40_000)
    monkeypatch.setattr(retry, "_FIRST_PAUSE", 0.001)


@pytest.fixture
def server(data):
    with http_server(data, delay=0.002) as running:
        yield running


@pytest.fixture(params=["tar", "parquet"])
def kind(request):
    return request.param


def module(kind, base, **options):
    return (WebDatasetDataModule if kind == "tar" else ManifestDataModule)(
        f"{base}/{{0..2}}.{kind}", **{**OPTIONS, **options}
    )


def size_of(data, kind):
    return sum(file.stat().st_size for file in data.glob(f"*.{kind}"))


def test_dropped_connections_lose_nothing(data, kind):
    with http_server(data, drop_every=3) as flaky:
        distant = module(kind, flaky.url, **PLAIN)
        assert pixels(distant.train_dataloader()) == pixels(module(kind, data, **PLAIN).train_dataloader())


def test_two_ranks_fetch_little_more_than_the_data_in_few_requests(data, server, kind):
    loaders = [module(kind, server.url, rank=rank, world_size=2).train_dataloader() for rank in range(2)]
    server.sent = server.requests = 0
    first = [id for loader in loaders for id in ids(loader)]
    assert len(first) == len(set(first)) == 150
    assert server.sent < 1.3 * size_of(data, kind)
    assert server.requests < 50
    assert [id for loader in loaders for id in ids(loader)] != first


def test_a_restart_reads_neither_the_index_nor_the_past_again(data, server, kind):
    whole = fit(module(kind, server.url), max_epochs=1, callbacks=[SaveAfter(16, "saved.ckpt")])
    server.sent = 0
    assert fit(module(kind, server.url), "saved.ckpt", max_epochs=1).seen["train"] == whole.seen["train"][16:]
    footers = 2 * 3 * 65536 * (kind == "parquet")  # Arrow reads this much of each file, in prepare_data and setup
    assert server.sent - footers < 0.6 * size_of(data, kind)


def _interrupted_or_resumed(kind, url, checkpoint):
    saving = [] if checkpoint else [SaveAfter(4, "saved.ckpt")]
    return fit(module(kind, url), checkpoint, max_epochs=1, callbacks=saving).seen["train"]


def test_a_resume_from_two_ranks_on_three_gives_the_unseen_samples(server, kind):
    before = succeeded(on_ranks(2, _interrupted_or_resumed, kind, server.url, None))
    after = succeeded(on_ranks(3, _interrupted_or_resumed, kind, server.url, "saved.ckpt"))
    unseen = in_step_order([steps[4:] for steps in before])
    assert sorted(id for id, _ in in_step_order(after)) == sorted(id for id, _ in unseen)
    assert len(unseen) == 150 - 4 * 2 * 8


def test_cached_samples_are_not_fetched_again(server, kind):
    loader = module(kind, server.url, cache_dir="cache", cache="auto").train_dataloader()
    ids(loader)
    again = module(kind, server.url, cache_dir="cache", cache="auto").train_dataloader()
    server.sent = 0
    assert len(ids(loader) + ids(again)) == 300
    assert server.sent == 0


def test_workers_get_their_bytes_from_one_read_ahead(data, server):
    loader = module(
        "tar", server.url, train_transform=[v2.Resize((8, 8)), v2.JPEG((30, 90)), *TO_FLOAT]
    ).train_dataloader()
    server.sent = 0
    assert len(set(ids(loader))) == 150
    assert server.sent < size_of(data, "tar")


def test_a_compressed_shard(server):
    assert ids(WebDatasetDataModule(f"{server.url}/packed.tgz", **PLAIN).train_dataloader()) == ["packed.tgz/0"]


def test_retries_are_bounded_and_no_credential_is_shown(data, caplog, monkeypatch):
    with http_server(data) as running, caplog.at_level(logging.DEBUG, "datamodules"):
        url = running.url.replace("//", "//user:hunter2@")
        signed = WebDatasetDataModule(f"{url}/0.tar?signature=hunter2", **OPTIONS)
        shown = [ids(signed.train_dataloader()), signed.state_dict(), signed, repr(signed)]
        running.drop_every = 1
        monkeypatch.setattr(retry, "PATIENCE", 0.2)
        for failing in (signed.train_dataloader, WebDatasetDataModule(f"{url}/gone.tar?signature=hunter2").setup):
            with pytest.raises(DataError, match=r"(0|gone)\.tar cannot be read") as raised:
                ids(failing())
            shown.append(traceback.format_exception(raised.value, limit=0))
    assert "hunter2" not in f"{shown} {caplog.text}"


def _fit_from_s3(options):
    return fit(WebDatasetDataModule("s3://data/*.tar", storage_options=options, **OPTIONS), max_epochs=1).seen["train"]


def test_s3(data):
    with s3_server(data) as options:
        parquet = ManifestDataModule("s3://data/*.parquet", storage_options=options, **PLAIN)
        assert pixels(parquet.train_dataloader()) == pixels(module("parquet", data, **PLAIN).train_dataloader())
        seen = in_step_order(succeeded(on_ranks(2, _fit_from_s3, options)))
    assert sorted(id for id, _ in seen) == sorted(ids(module("tar", data).train_dataloader()))


def test_remote_parquet_is_split_and_pinned_by_its_images(data, server):
    def validation(base, shards, **options):
        table = ManifestDataModule([f"{base}/{n}.parquet" for n in shards], val_split=6, **options).tables["val"]
        return {table.images["image"].read(row) for row in table.rows.tolist()}

    pinned = validation(server.url, [1], split_file="split.csv")
    assert pinned == validation(data, [1]) == validation(server.url, [0, 1], split_file="split.csv")


def test_a_server_without_tags_cannot_pass_one_shard_off_as_another(tmp_path):
    with http_server(tmp_path, tags=False) as running:
        for label in "01":
            tar(tmp_path / "a.tar", {"0.jpg": jpeg(0), "0.cls": label})
            assert WebDatasetDataModule(f"{running.url}/a.tar", val_split=0).dataset("train").targets == [int(label)]


def test_a_password_with_a_slash_is_hidden_too():
    assert retry.without_secrets("http://me:pa/ss@host:80/a@2x.tar") == "http://host:80/a@2x.tar"


def test_a_block_is_freed_after_its_last_use(server, monkeypatch):
    class Block(list):
        pass

    blocks, fetch = [], remote.RemoteSpans.fetch

    def watched(column, number):
        blocks.append(weakref.ref(block := Block(fetch(column, number))))
        return block

    monkeypatch.setattr(remote.RemoteSpans, "fetch", watched)
    monkeypatch.setattr(read_ahead, "AHEAD_BYTES", 80_000)
    loader = module("tar", server.url, shuffle=False, num_workers=0).train_dataloader()
    held = [sum(each() is not None for each in blocks) for _ in loader]
    assert max(held) <= 6 < len(blocks) / 2
