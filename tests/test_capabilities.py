"""Users' datatypes get typed state and the core's capabilities through the same interfaces as built-in ones."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

import relflow as rf
from relflow.datatypes.capabilities import JoinKeyType, TemporalType


@dataclass
class DayRange:
    first: float
    last: float


@dataclass
class DayNumberState:
    days: DayRange | None = None
    _chunk_count: int = 0


class DayNumber(TemporalType):
    accepts = (pa.types.is_integer,)
    state_type = DayNumberState

    def learn(self, values, state):
        state.days = state.days or DayRange(min(values.to_pylist()), max(values.to_pylist()))
        state._chunk_count += 1

    def encode(self, values, state):
        return values.to_numpy() * 86_400.0

    def n_features(self, state):
        return 1

    def get_timestamps(self, raw):
        return raw

    def shift_timestamps(self, raw, seconds):
        return raw + seconds

    def compute_time_features(self, raw, reference, gaps, state):
        return (reference - raw)[:, None] / 86_400 / (state.days.last - state.days.first)

    def get_age_rank(self, features):
        return features[0] - 0.5

    def get_scaled_age(self, features):
        return features[0]


class LastDigit(JoinKeyType):
    accepts = (pa.types.is_integer,)

    def encode(self, values, state):
        return values.to_numpy() % 10

    def compute_join_keys(self, raw, state):
        return raw + 1


def make_record(now=20, day=15, code=13, event_code=3):
    return {"now": now, "code": code, "events": [{"day": day, "code": event_code}], "y": code % 10 == event_code}


def test_a_users_type_can_be_temporal_be_joined_and_keep_a_dataclass(tmp_path):
    model = rf.Model.xs(
        now=DayNumber(cutoff=True),
        code=LastDigit,
        events=rf.Branch(day=DayNumber, code=LastDigit),
        y=rf.Boolean(mask=True),
    )
    records = [make_record(20 + index, index, index, index % 4) for index in range(32)]
    model.fit(records, validate=records, max_epochs=8, verbose=False)
    loaded = rf.Model.load(model.save(tmp_path / "model.rf"))
    assert DayNumber.get_state(loaded, "events/day") == DayNumberState(DayRange(0, 31))

    cases = [make_record(), make_record(now=120, day=115, code=23), make_record(day=0), make_record(code=14)]
    base, equivalent, older, unmatched = loaded.predict(cases, flat=True)["y_probability"].to_numpy()
    assert np.isclose(base, equivalent, rtol=0, atol=1e-6)
    assert abs(base - older) > 1e-5 and abs(base - unmatched) > 1e-5


def test_a_built_in_type_is_found_by_name_before_its_module_is_imported():
    script = (
        "import sys, relflow.datatypes\n"
        "from relflow.schema.nodes import get_node_type\n"
        "assert 'relflow.datatypes.vector' not in sys.modules\n"
        "print(get_node_type('vector').__name__)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "Vector\n"
