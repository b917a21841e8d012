import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import OptionError, ResumeError
from datamodules.sampling.blocks import Blocks
from datamodules.sampling.grouping import ByBucket
from datamodules.sampling.order import Order
from datamodules.sampling.steps import Batching

counts, worlds, batch_sizes, seeds = st.integers(1, 200), st.integers(1, 9), st.integers(1, 12), st.integers(0, 99)
many = settings(max_examples=300)


def batches(epoch, steps=None):
    steps = epoch.steps if steps is None else steps
    return [
        epoch.indices[start:end].tolist() for start, end in zip(steps.starts.ravel(), steps.ends.ravel(), strict=True)
    ]


def flat(lists):
    return [index for each in lists for index in each]


@many
@given(counts, worlds, batch_sizes, st.booleans(), seeds)
def test_every_sample_comes_once_and_no_batch_is_empty(count, ranks, size, training, seed):
    order, batching = Order(count, shuffle=training), Batching(ranks, size, training)
    if count < ranks:
        with pytest.raises(OptionError, match=f"{count} samples cannot be shared among {ranks} ranks"):
            order.epoch(seed, 0, batching)
        return
    made = batches(order.epoch(seed, 0, batching))
    left_out = count % ranks if training and size == 1 else 0
    assert len(flat(made)) == len(set(flat(made))) == count - left_out
    assert len(made) % ranks == 0
    assert all(1 <= len(each) <= size + (training != (size == 1)) for each in made)


@given(counts, worlds, worlds, batch_sizes, seeds)
def test_the_order_does_not_depend_on_ranks_or_batch_size(count, ranks, other_ranks, size, seed):
    order = Order(count + 9, shuffle=True)
    first, second = (
        order.epoch(seed, 3, Batching(ranks, size + 1, True)),
        order.epoch(seed, 3, Batching(other_ranks, 5, True)),
    )
    assert flat(batches(first)) == flat(batches(second))


@many
@given(counts, worlds, batch_sizes, worlds, st.integers(2, 12), st.data())
def test_a_resume_under_any_layout_gets_exactly_the_rest(count, ranks, size, new_ranks, new_size, data):
    order = Order(count + 9, shuffle=True)
    before, after = (
        order.epoch(0, 0, Batching(ranks, size + 1, True)),
        order.epoch(0, 0, Batching(new_ranks, new_size, True)),
    )
    position = data.draw(st.sampled_from([0, *before.steps.ends[:-1, -1].tolist()]))
    if order.size - position < new_ranks:
        with pytest.raises(ResumeError, match="too few"):
            after.steps_from(position)
    else:
        assert flat(batches(after, after.steps_from(position))) == before.indices[position:].tolist()


@given(counts, worlds, batch_sizes)
def test_drop_last_leaves_only_full_batches(count, ranks, size):
    made = batches(Order(count + ranks * size).epoch(0, 0, Batching(ranks, size, True, drop_last=True)))
    assert {len(each) for each in made} == {size}
    assert len(made) == (count // (ranks * size) + 1) * ranks


def test_at_batch_size_one_another_sample_is_left_out_each_epoch():
    seen = [set(flat(batches(Order(7).epoch(0, number, Batching(3, 1, True))))) for number in range(7)]
    assert sorted((set(range(7)) - each).pop() for each in seen) == list(range(7))


def test_neighbouring_seeds_and_epochs_give_unrelated_orders():
    orders = {
        tuple(Order(30, shuffle=True).epoch(seed, number, Batching(1, 4, True)).indices)
        for seed in range(5)
        for number in range(5)
    }
    assert len(orders) == 25


@many
@given(st.lists(st.integers(0, 4), min_size=40, max_size=150), st.integers(1, 6), st.integers(2, 9), seeds)
def test_buckets_give_one_shape_to_a_batch_and_equal_steps(buckets, ranks, size, seed):
    bucket_of = np.array(buckets)
    epoch = Order(len(buckets), shuffle=True, grouping=ByBucket(bucket_of)).epoch(seed, 0, Batching(ranks, size, True))
    made = batches(epoch)
    assert sorted(flat(made)) == list(range(len(buckets)))
    assert all(len(set(bucket_of[each])) == 1 and len(each) <= size for each in made)
    for taken, position in enumerate(epoch.steps.ends[:, -1].tolist(), 1):
        assert batches(epoch, epoch.steps_from(position)) == made[taken * ranks :]


@given(st.lists(st.integers(0, 2), min_size=16, max_size=40), st.integers(1, 6), batch_sizes)
def test_evaluation_keeps_every_sample_in_its_bucket(buckets, ranks, size):
    bucket_of = np.array(buckets)
    made = batches(Order(len(buckets), grouping=ByBucket(bucket_of)).epoch(0, 0, Batching(ranks, size, False)))
    assert sorted(flat(made)) == list(range(len(buckets)))
    assert all(len(set(bucket_of[each])) == 1 for each in made)


@given(st.integers(200, 400), st.integers(1, 5), batch_sizes, seeds)
def test_ranks_share_few_remote_blocks(count, ranks, size, seed):
    block_of = np.arange(count) // 10
    made = batches(
        Order(count, shuffle=True, blocks=Blocks(block_of, 4)).epoch(seed, 0, Batching(ranks, size + 1, True))
    )
    assert sorted(flat(made)) == list(range(count))
    assert sum(len(set(block_of[flat(made[rank::ranks])])) for rank in range(ranks)) < block_of.max() + 1 + ranks


def test_weights_work_past_the_limit_of_torchs_multinomial():
    weights = np.zeros(2**24 + 3)
    weights[[5, -1]] = 1, 3
    indices = Order(len(weights), weights=weights).epoch(0, 0, Batching(1, 4096, True)).indices
    assert (indices == 5).mean() == pytest.approx(0.25, abs=1e-6)
    assert ((indices == 5) | (indices == len(weights) - 1)).all()
