"""A section checks its values as a pydantic model with the same types does."""

import pickle
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dlio.workload.section import REQUIRED, Secret, Section, declare, internal
from dlio.workload.validation import Before, Limits, validator_of


def listed(value):
    return [value] if isinstance(value, str) else value


class Inner(Section):
    name: str = declare(REQUIRED, min_length=1)


class Keys(Section):
    count: Annotated[int, Limits(ge=1)] | None = declare(None, le=9)
    share: float = declare(0.5, lt=1)
    axis: int | Literal["file"] = 0
    words: Annotated[tuple[str, ...], Before(listed)] = declare((), max_length=2)
    flags: dict[str, bool] = declare({})
    inner: tuple[Inner, ...] = ()


class InnerModel(pydantic.BaseModel, extra="forbid", coerce_numbers_to_str=True):
    name: str = pydantic.Field(min_length=1)


class KeysModel(pydantic.BaseModel, extra="forbid", coerce_numbers_to_str=True):
    count: Annotated[int, pydantic.Field(ge=1, le=9)] | None = None
    share: float = pydantic.Field(0.5, lt=1)
    axis: int | Literal["file"] = 0
    words: Annotated[tuple[str, ...], pydantic.Field(max_length=2), pydantic.BeforeValidator(listed)] = ()
    flags: dict[str, bool] = {}
    inner: tuple[InnerModel, ...] = ()


class Account(Section):
    password: Secret | None = None
    role: str = internal("train")


PLAIN = st.sampled_from([None, True, 0, 3, 10, 0.25, "", "3", "yes", "file"])
MAPPINGS = st.dictionaries(st.sampled_from(["name", "other"]), PLAIN)
VALUES = PLAIN | MAPPINGS | st.lists(PLAIN | MAPPINGS, max_size=3)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from([*Keys.declared, "unknown"]), VALUES, max_size=2))
def test_pydantic_takes_and_refuses_the_same(values):
    try:
        model = KeysModel.model_validate(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]["loc"]
    else:
        keys = Keys.validated(values)
        assert keys.to_json() == model.model_dump(mode="json")
        assert keys.to_json(with_defaults=False) == model.model_dump(mode="json", exclude_defaults=True)
        assert keys.given == model.model_fields_set
        assert pickle.loads(pickle.dumps(keys)) == keys
        return
    with pytest.raises(pydantic.ValidationError) as refused:
        Keys.validated(values)
    assert refused.value.errors()[0]["loc"] == first


def test_a_document_shows_no_secret_and_no_internal_value():
    account = Account(password="hunter2", role="valid")
    assert account.password.text == "hunter2"
    assert "hunter2" not in f"{account} {account!r} {account.password}"
    assert account.to_json() == {"password": None}


def test_mistakes_in_the_program_are_errors():
    with pytest.raises(ValueError, match="name"):
        Inner()
    with pytest.raises(TypeError, match="no key counts"):
        Keys().replaced(counts=1)
    with pytest.raises(ValueError, match="frozen"):
        del Keys(count=2).count
    for annotation in (Annotated[int, Limits(lte=5)], Annotated[int | Literal["file"], Limits(le=5)]):
        with pytest.raises(TypeError, match="no limit"):
            validator_of(annotation)
