import msgspec
from hypothesis import given
from hypothesis import strategies as st

from splitserve.common.runner.block_tables import TableCopies, TableRows
from splitserve.common.scheduler.step import Chunk, StepSize
from splitserve.common.worker.commands import RunStep

# In each step: which of six sequences run, and whether each keeps, grows or loses its blocks.
STEPS = st.lists(
    st.dictionaries(st.integers(0, 5), st.sampled_from(["keep", "grow", "lose"]), max_size=4),
    max_size=30,
)


def message(chunks, sent):
    return msgspec.msgpack.encode(RunStep.of(chunks, sent, StepSize.of(chunks), None))


@given(STEPS)
def test_a_follower_rebuilds_every_table_from_its_news(steps):
    sent, received, blocks = TableRows(8), TableCopies(), iter(range(1000))
    tables = [([next(blocks)], [next(blocks)]) for _ in range(6)]
    for step in steps:
        for sequence, change in step.items():
            if change == "lose":
                tables[sequence] = [], []
            if change != "keep":
                for count, table in enumerate(tables[sequence], 1):
                    table += [next(blocks) for _ in range(count)]
        chunks = [Chunk([7], 0, tables[sequence], 1) for sequence in step]
        heard = msgspec.msgpack.decode(message(chunks, sent), type=RunStep)
        assert heard.whole_chunks(received) == chunks


def test_a_step_carries_only_the_blocks_that_are_new():
    sent, table = TableRows(2), list(range(5000))
    message([Chunk([7], 0, (table,), 1)], sent)
    table.append(9)
    assert len(message([Chunk([7], 1, (table,), 1)], sent)) < 120


def test_the_micro_batches_of_a_pipeline_keep_their_rows_while_sequences_come_and_go():
    rows, lasting = TableRows(3), [[1], [2]]
    rows.update(lasting)
    for number in range(10):
        _, extensions = rows.update([lasting[0], [10 + number]])
        assert [blocks for *_, blocks in extensions] == [[10 + number]]
        assert rows.update([lasting[1], lasting[0]])[1] == []
