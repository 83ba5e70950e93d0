"""The start position of a partition, and the replay of what was skipped."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from sprompts.daemon.runtime.skipped_ranges import SkippedRanges, plan_start
from sprompts.protocol.log_position import LogPosition

ACTIONS = st.lists(
    st.tuples(st.sampled_from(["read", "other registry reads", "restart", "replay"]), st.integers(0, 6))
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(ACTIONS)
def test_each_offset_is_read_once_and_a_foreign_one_only_by_a_replay(actions):
    position = LogPosition(0)
    skipped = SkippedRanges()
    handled_offset = 0
    foreign_offsets = set()
    requested_offsets = set()
    read_offsets = []
    for action, count in [*actions, ("replay", 0), ("read", 1_000)]:
        if action == "read":
            offsets = range(position.offset, position.offset + count)
            read_offsets += filter(skipped.should_read, offsets)
            position = LogPosition(offsets.stop)
            handled_offset = skipped.get_handled_position(position).offset
            assert foreign_offsets.intersection(read_offsets) <= requested_offsets
            continue
        if action == "other registry reads":
            foreign_offsets.update(range(handled_offset, handled_offset + count))
            handled_offset += count
        if action == "replay":
            skipped = replace(skipped, is_replay_requested=True)
            requested_offsets |= foreign_offsets
        stored = SkippedRanges.from_json(skipped.to_json())
        position, skipped, _ = plan_start(position, stored, LogPosition(handled_offset))
    assert sorted(read_offsets) == list(range(position.offset))


def test_a_position_in_a_lost_tail_yields_to_a_lower_offset_of_a_later_epoch():
    before_loss = LogPosition(90, leader_epoch=1)
    after_loss = LogPosition(20, leader_epoch=3)
    skipped = SkippedRanges((range(10, 30), range(40, 50)))
    plan = plan_start(before_loss, skipped, handled=after_loss)
    assert plan.position == after_loss
    assert plan.skipped.ranges == (range(10, 20),)
    assert plan_start(after_loss, SkippedRanges(), handled=before_loss).position == after_loss
