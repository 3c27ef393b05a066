"""The driver and the executors of a SparkApplication, whose pods Spark puts together from many fields."""

import re
from functools import partial

from moorage.manifests.kinds.roles import Role, opened
from moorage.manifests.parsing.fields import Field, Json, quoted

_JAVA_SIZE = re.compile(r"([0-9]{1,12})(b|kb?|mb?|gb?|tb?|pb?)?")
_MIB, _LEAST_OVERHEAD_MIB, _DEFAULT_MEMORY_MIB = 2**20, 384, 1_024
# As many as Spark starts unless it is told otherwise.
_DEFAULT_EXECUTORS = 2
_COPIED = ("affinity", "tolerations", "schedulerName", "hostNetwork", "terminationGracePeriodSeconds")


def _mebibytes(field: Field, default: int = 0) -> int:
    """To Spark, 4g is 4 GiB, and a bare number is in MiB."""
    if not field.given:
        return default
    if not (size := _JAVA_SIZE.fullmatch(str(field.value).strip().lower())):
        raise field.error(f"{quoted(field.value)} is not a size such as 512m or 4g.")
    return (int(size[1]) << 10 * "bkmgtp".index((size[2] or "m")[0])) // _MIB


def _setting(spec: Field, own: Field, name: str) -> Field:
    return own if own.given else spec["sparkConf"][name]


def _number(field: Field, default: float) -> float:
    try:
        if 0 <= (number := float(field.value) if field.given else default) < 2**31:
            return number
    except (TypeError, ValueError):
        pass
    raise field.error(f"{quoted(field.value)} is not a number of 0 or more.")


def _memory_mib(spec: Field, role: str) -> int:
    heap = _mebibytes(_setting(spec, spec[role]["memory"], f"spark.{role}.memory"), _DEFAULT_MEMORY_MIB)
    on_the_jvm = spec["type"].text() not in ("Python", "R")
    factor = _setting(spec, spec["memoryOverheadFactor"], "spark.kubernetes.memoryOverheadFactor")
    usual = max(_LEAST_OVERHEAD_MIB, int(heap * _number(factor, 0.1 if on_the_jvm else 0.4)))
    return heap + _mebibytes(_setting(spec, spec[role]["memoryOverhead"], f"spark.{role}.memoryOverhead"), usual)


def _requests(spec: Field, role: str) -> Json:
    own = spec[role]
    asked = _setting(spec, own["coreRequest"], f"spark.kubernetes.{role}.request.cores")
    cores = asked if asked.given else _setting(spec, own["cores"], f"spark.{role}.cores")
    requests = {"cpu": cores.value or 1, "memory": f"{_memory_mib(spec, role)}Mi"}
    if own["gpu"].given:
        requests[own["gpu"]["name"].required().text()] = own["gpu"]["quantity"].integer()
    return requests


def _template(spec: Field, role: str) -> Field:
    own, base = spec[role], spec[role]["template"]
    first, *others = base["spec"]["containers"].items() or [Field(None)]
    resources = {"limits": first["resources"]["limits"].value, "requests": _requests(spec, role)}
    sidecars = [each.value for each in (*others, *own["sidecars"].items())]
    pod = {key: each.value for key, each in base["spec"].entries().items()}
    pod |= {key: own[key].value for key in (*_COPIED, "priorityClassName") if own[key].given}
    pod["containers"] = [{"name": role, "resources": resources}, *sidecars]
    pod["initContainers"] = [each.value for holder in (base["spec"], own) for each in holder["initContainers"].items()]
    selectors = (each["nodeSelector"].texts() for each in (base["spec"], spec, own))
    pod["nodeSelector"] = {key: value for each in selectors for key, value in each.items()}
    marks = {key: base["metadata"][key].texts() | own[key].texts() for key in ("labels", "annotations")}
    return Field({"metadata": marks, "spec": pod}, own.where, own.steps)


def _open(role: str, item: Json) -> Json:
    own = opened(item, ("spec", role))
    return {"metadata": own, "spec": own}


def roles_of(root: Field) -> list[Role]:
    spec = root["spec"].required()
    instances = _setting(spec, spec["executor"]["instances"], "spark.executor.instances")
    executors = int(_number(instances, _DEFAULT_EXECUTORS))
    return [
        Role("driver", 1, spec["driver"], _template(spec, "driver"), partial(_open, "driver")),
        Role("executor", executors, instances, _template(spec, "executor"), partial(_open, "executor"), late=True),
    ]
