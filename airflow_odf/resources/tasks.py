"""Task specs: the nine kinds of the spec, and custom kinds that a URL names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from airflow_odf.resources.base import ByKind, Model
from airflow_odf.resources.faults import Fault, invalid, quote
from airflow_odf.resources.references import DatasetRef, ResourceRef, ServiceAccountRef, SourceRef, ValueRef, of_type
from airflow_odf.resources.scalars import ByteSize, Count, Duration, HeaderName, HttpUrl, Positive, Text
from airflow_odf.resources.templates import PayloadTemplate

HTTP_SYNC_SCHEMES = ("http", "https", "odf+http", "odf+https")
_AUTH_BY_SCHEME = {"file": (), "s3": ("Aws",), **dict.fromkeys(HTTP_SYNC_SCHEMES, ("Bearer", "Headers"))}


def _check_task_name(name: str) -> str:
    """A task's name is its id in Airflow."""
    if not re.fullmatch(r"\w[\w.-]{0,199}", name, re.ASCII) or ".." in name:
        raise invalid(f"{quote(name)} is not a task name: use up to 200 letters, digits, `_`, `-` and single `.`")
    return name


def _check_block_hash(text: str) -> str:
    if not re.fullmatch(r"[fF]1620[0-9a-fA-F]{64}|z[1-9A-Za-z]{40,60}", text):
        raise invalid(f"{quote(text)} is not a block hash; copy a whole one (`f1620` and 64 hex digits) from `odf log`")
    return text if text.startswith("z") else text.lower()


BlockHash = Annotated[str, AfterValidator(_check_block_hash)]


class RetryPolicy(Model):
    """How recoverable failures are retried. `maxAttempts` counts the first attempt too."""

    max_attempts: Count | None = None
    min_delay: Duration | None = None
    backoff: Literal["Linear", "Exponential"] | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        if isinstance(data, dict) and str(data.get("backoff")).lower() == "none":
            return {**data, "backoff": None}
        return data


class BaseTask(Model):
    """What all kinds share. `target` and `serviceAccount` default to those of the run."""

    kind: str
    name: Annotated[str, AfterValidator(_check_task_name)] | None = None
    target: DatasetRef | None = None
    service_account: ServiceAccountRef | None = None
    on_no_op: Literal["Continue", "Break"] = "Continue"
    on_failure: Literal["Fail", "Continue"] = "Fail"


def _lift_params(data: Any) -> Any:
    """Older manifests kept a task's own fields under ``params``."""
    if isinstance(data, dict) and isinstance(data.get("params"), dict) and not data["params"].keys() & data.keys():
        return {key: value for key, value in data.items() if key != "params"} | data["params"]
    return data


class IngestTask(BaseTask):
    """Fetches data from a Source and appends it to a root dataset."""

    renamed = {"targetSliceRecords": "targetRecordsPerSlice"}

    kind: Literal["Ingest"] = "Ingest"
    source: SourceRef
    target_records_per_slice: Annotated[Count, Positive] | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        return _lift_params(data)


class TransformTask(BaseTask):
    """Runs a derivative dataset's query over what is new in its inputs."""

    kind: Literal["Transform"] = "Transform"


class BearerAuth(Model):
    """Sends a token in the Authorization header."""

    kind: Literal["Bearer"] = "Bearer"
    token: ValueRef


class AwsAuth(Model):
    """Credentials for S3 or a compatible store."""

    kind: Literal["Aws"] = "Aws"
    endpoint: HttpUrl | None = None
    region: Text | None = None
    access_key: ValueRef | None = None
    secret_key: ValueRef | None = None


class AuthHeader(Model):
    name: HeaderName
    value: ValueRef


class HeadersAuth(Model):
    """Sends request headers whose values come from secrets or variables."""

    kind: Literal["Headers"] = "Headers"
    headers: tuple[AuthHeader, ...]


SyncAuth = Annotated[BearerAuth | AwsAuth | HeadersAuth, ByKind()]


class SyncEndpoint(Model):
    """A remote dataset. The scheme of `url` selects the protocol."""

    url: Text = Field(repr=False)
    auth: SyncAuth | None = None

    @property
    def scheme(self) -> str:
        return self.url.partition(":")[0].lower()

    @property
    def fault(self) -> Fault | None:
        """Why no sync can use it. The message omits the URL, which may hold a key."""
        if (fitting := _AUTH_BY_SCHEME.get(self.scheme)) is None:
            schemes = ", ".join(f"{scheme}://" for scheme in _AUTH_BY_SCHEME)
            return Fault(("url",), f"this kind of URL is not supported; it must start with one of {schemes}")
        if self.auth and self.auth.kind not in fitting:
            takes = f"which takes {' or '.join(fitting) or 'no'} auth"
            return Fault(("auth", "kind"), f"{self.auth.kind} auth does not apply to a {self.scheme}:// URL, {takes}")
        return None


class SyncFromTask(BaseTask):
    """Pulls new blocks from a remote dataset."""

    kind: Literal["SyncFrom"] = "SyncFrom"
    source: SyncEndpoint
    force: bool = False


class SyncToTask(BaseTask):
    """Pushes new blocks to a remote dataset."""

    kind: Literal["SyncTo"] = "SyncTo"
    destination: SyncEndpoint
    force: bool = False
    create_if_not_exists: bool = True


class CompactionTask(BaseTask):
    """Merges the small slices of a root dataset, which rewrites its history."""

    kind: Literal["Compaction"] = "Compaction"
    max_slice_size: Annotated[ByteSize, Positive] | None = None
    max_slice_records: Annotated[Count, Positive] | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        return _lift_params(data)


class ResetTask(BaseTask):
    """Moves a block reference to an earlier block, by default to the Seed."""

    kind: Literal["Reset"] = "Reset"
    ref: Text = "head"
    new_block_hash: BlockHash | None = None
    old_block_hash: BlockHash | None = None


class GarbageCollectionTask(BaseTask):
    """Removes the files that a dataset's chain no longer refers to."""

    kind: Literal["GarbageCollection"] = "GarbageCollection"


class VerifyTask(BaseTask):
    """Checks a dataset's blocks and data against their hashes."""

    kind: Literal["Verify"] = "Verify"
    replay_transform: bool = False


class WebhookCallTask(BaseTask):
    """Posts a payload to a WebhookEndpoint."""

    kind: Literal["WebhookCall"] = "WebhookCall"
    endpoint: Annotated[ResourceRef, of_type("WebhookEndpoint")]
    payload: PayloadTemplate | None = None
    retry_policy: RetryPolicy | None = None

    @classmethod
    def expand(cls, data: Any) -> Any:
        if isinstance(data, dict) and "endpoint" not in data:
            return {"endpoint" if key == "target" else key: value for key, value in data.items()}
        return data


class CustomTask(BaseTask):
    """A kind that a plug-in registers under a URL. Its parameters stand beside `kind`."""

    model_config = ConfigDict(extra="allow")

    kind: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9+.-]*://\S+$")]

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @model_serializer(mode="wrap")
    def _keep_nulls(self, serialize: SerializerFunctionWrapHandler) -> Any:
        return serialize(self) | {name: None for name, value in self.parameters.items() if value is None}


TaskSpec = Annotated[
    IngestTask
    | TransformTask
    | SyncFromTask
    | SyncToTask
    | CompactionTask
    | ResetTask
    | GarbageCollectionTask
    | VerifyTask
    | WebhookCallTask
    | CustomTask,
    ByKind(),
]


def task_names(tasks: Sequence[BaseTask]) -> list[str]:
    """Each task's own name, or else ``task-<index>-<kind in kebab case>``."""
    return [task.name or f"task-{index}-{_kebab(task.kind)}" for index, task in enumerate(tasks)]


def _kebab(kind: str) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+", kind.rstrip("/").rpartition("/")[2][:100])
    return "-".join(words).lower() or "custom"


def _check_names_unique(tasks: tuple[BaseTask, ...]) -> tuple[BaseTask, ...]:
    first: dict[str, int] = {}
    for index, name in enumerate(task_names(tasks)):
        if first.setdefault(name, index) != index:
            raise invalid(f"tasks[{first[name]}] is also named `{name}`; rename one of them", index, "name")
    return tasks


TaskList = Annotated[tuple[TaskSpec, ...], AfterValidator(_check_names_unique)]
