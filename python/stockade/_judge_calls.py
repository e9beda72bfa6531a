"""What to judge, and the calls that judge it and keep its test data, with no I/O."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Unpack

from . import _results
from ._calls import (
    EVENT_STREAM,
    Call,
    Content,
    JobCalls,
    Pages,
    as_body,
    as_segment,
    encode,
    encode_content,
    ignore_body,
    without_none,
)
from ._errors import InvalidRequestError, invalid_argument
from ._options import (
    Code,
    Limits,
    ProgramOptions,
    StrPath,
    as_limits,
    as_str_list,
    check_options,
    encode_utf8,
)
from ._results import Blob, Judgement


@dataclass(frozen=True)
class Case:
    """One test of a solution."""

    stdin: str | bytes | Blob = ""
    """With an interactor, only that reads it."""
    expected_output: str | bytes | Blob | None = None
    """Without it or a checker, any output is accepted."""
    _: KW_ONLY
    args: Sequence[StrPath] | None = None
    """They follow the solution's own."""
    limits: Limits | None = None
    """They replace the solution's, within the policy's."""


@dataclass(frozen=True)
class Program:
    """A checker or an interactor. It has the solution's policy, image and user, and none of its other options."""

    code: Code
    language: str = "python"
    _: KW_ONLY
    args: Sequence[StrPath] | None = None
    env: Mapping[str, str] | None = None
    compile_args: Sequence[str] | None = None
    packages: Sequence[str] | None = None
    limits: Limits | None = None


class JudgeOptions(ProgramOptions, total=False):
    compare: Literal["trim", "exact", "tokens"] | None
    checker: Program | None
    interactor: Program | None
    stop_on_failure: bool | None


@contextmanager
def _beneath(parent: str) -> Iterator[None]:
    """Names the field at fault as the service does, such as `cases[2].stdin`."""
    try:
        yield
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{parent}.{error}", f"{parent}.{error.field}") from None


def _encode_case(case: Case) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    inline = without_none(stdin=case.stdin, expected_output=case.expected_output)
    # The two share one encoding.
    is_text = all(isinstance(data, str | Blob) for data in inline.values())
    for name, data in inline.items():
        if isinstance(data, Blob):
            fields["stdin_blob" if name == "stdin" else "expected_blob"] = data.id
        else:
            raw = encode_utf8(name, data) if isinstance(data, str) else data
            fields[name], fields["encoding"] = encode_content(name, data if is_text else raw)
    if case.args is not None:
        fields["args"] = as_str_list("args", case.args)
    if case.limits is not None:
        fields["limits"] = as_limits(case.limits)
    return fields


def _encode_cases(cases: object) -> Iterator[dict[str, Any]]:
    if not isinstance(cases, Iterable):
        raise invalid_argument("cases", f"give a list of stockade.Case, not {type(cases).__name__}")
    for index, case in enumerate(cases):
        if not isinstance(case, Case):
            raise invalid_argument(f"cases[{index}]", f"give a stockade.Case, not {type(case).__name__}")
        with _beneath(f"cases[{index}]"):
            fields = _encode_case(case)
        yield fields


class JudgeCalls(JobCalls):
    def _judge_request(
        self, code: Code, language: str, cases: Iterable[Case], options: Mapping[str, Any]
    ) -> dict[str, Any]:
        solution: Any = check_options(options, JudgeOptions)
        own = {name: solution.pop(name) for name in ("compare", "stop_on_failure") if name in solution}
        for role in ("checker", "interactor"):
            if role in solution:
                own[role] = self._encode_program(role, solution.pop(role))
        return {**self._job(None, code, language, solution), **own, "cases": list(_encode_cases(cases))}

    def _encode_program(self, role: str, program: object) -> dict[str, Any]:
        if not isinstance(program, Program):
            raise invalid_argument(role, f"give a stockade.Program, not {type(program).__name__}")
        options: Any = vars(program).copy()
        with _beneath(role):
            job = self._job(None, options.pop("code"), options.pop("language"), options)
        # The service takes these two from the solution.
        return {name: value for name, value in job.items() if name not in ("policy", "encoding")}

    def _judge(
        self, code: Code, language: str = "python", *, cases: Iterable[Case], **options: Unpack[JudgeOptions]
    ) -> Call[Judgement]:
        """Compiles a solution once, and judges it on each case in a new sandbox."""
        body = encode(self._judge_request(code, language, cases, options))
        return Call("POST", "/v1/judge", _results.judgement, body)

    def _stream_judge(
        self, code: Code, language: str, cases: Iterable[Case], options: JudgeOptions
    ) -> Call[Judgement]:
        return replace(self._judge(code, language, cases=cases, **options), accept=EVENT_STREAM)

    def _upload_blob(self, content: Content) -> Call[Blob]:
        """Stores test data for cases to name: a text, bytes, a binary file or chunks of bytes."""
        return Call("POST", "/v1/blobs", _results.blob, as_body(content))

    def _blob(self, id: str) -> Call[Blob]:
        """The blob with this id, which is the SHA-256 of its content in hex."""
        return Call("GET", f"/v1/blobs/{as_segment(id, 'blob')}", _results.blob)

    def _blobs(self) -> Pages[Blob]:
        return Pages("/v1/blobs", "blobs", _results.blob)

    def _delete_blob(self, blob: Blob | str) -> Call[None]:
        """Deletes a blob. A stored job that has yet to read it fails."""
        id = blob.id if isinstance(blob, Blob) else blob
        return Call("DELETE", f"/v1/blobs/{as_segment(id, 'blob')}", ignore_body)
