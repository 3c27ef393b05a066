"""A role is one pod set of a custom resource, with where it is written and how its pods come."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from moorage.manifests.kinds.declaration import Declaration, PodSetRule
from moorage.manifests.kinds.expressions import EACH_ENTRY, field_at, fields_at
from moorage.manifests.parsing.fields import INT32, Field, Json, Steps
from moorage.manifests.templates import Template, template_from


@dataclass(frozen=True, slots=True)
class Role:
    name: str
    count: int
    # Where its count is written.
    origin: Field
    # As its pods will be.
    template: Field
    # Given the object, it returns what the controller copies to these pods, in the shape of a template and for
    # changing in place. It makes what is missing.
    open_template: Callable[[Json], Json]
    # Its pods are made only once others run.
    late: bool = False
    # Labels of a pod, each with what it is multiplied by. Their sum, less `first_index`, is the pod's rank.
    rank: tuple[tuple[str, int], ...] = ()
    first_index: int = 0
    # Kueue takes the same template for it.
    is_as_in_kueue: bool = False
    # Set if it has rules beyond those of its template.
    read: Template | None = None
    # Set if an Integration declares it.
    rule: PodSetRule | None = None

    @property
    def pods_per_replica(self) -> int:
        return self.rank[0][1] if len(self.rank) > 1 else 1

    def lower(self, item: Json, pods: int, to_remove: list[str]) -> None:
        """Edits the object so that it asks for no more than so many pods."""
        if self.rule:
            own, (*above, last) = opened(item, self.origin.steps), self.rule.replicas_at
            replicas = opened(own, tuple(above))[last] = pods // self.pods_per_replica
            if (path := self.rule.min_replicas_at) and field_at(Field(own), path).integer() > replicas:
                opened(own, path[:-1])[path[-1]] = replicas
            if path := self.rule.pods_to_remove_at:
                opened(own, path[:-1])[path[-1]] = to_remove

    def as_template(self) -> Template:
        slice_size = self.rank[0][1] if len(self.rank) > 1 else 0
        return self.read or template_from(self.template.required(), self.name, self.count, self.origin, {}, slice_size)


def opened(holder: Any, steps: Steps, default: Json | None = None) -> Json:
    """The mapping at these steps, which is made if it is missing."""
    for depth, step in enumerate(steps, start=1):
        if isinstance(step, str) and not holder.get(step):
            holder[step] = dict(default or {}) if depth == len(steps) else {}
        holder = holder[step]
    found: Json = holder
    return found


def with_containers(template: Field, containers: list[Json], init_containers: list[Json]) -> Field:
    if not (template.given and (containers or init_containers)):
        return template
    spec = template["spec"].required()
    more = {"containers": containers, "initContainers": init_containers}
    lists = {key: [*(each.value for each in spec[key].items()), *added] for key, added in more.items() if added}
    return Field(template.value | {"spec": spec.value | lists}, template.where, template.steps)


def _name(rule: PodSetRule, own: Field) -> str:
    if rule.name_from:
        return field_at(own, rule.name_from).required().text().lower()
    step = own.steps[-len(rule.at) + rule.at.index(EACH_ENTRY)] if EACH_ENTRY in rule.at else "main"
    return rule.name or str(step).lower()


def _role(rule: PodSetRule, root: Field, own: Field) -> Role:
    count = Field(rule.count.of(int, root, own), own.where, own.steps).integer(most=INT32)
    written = field_at(own, rule.template)
    default = rule.default_template.of(dict, root, own) if rule.default_template and not written.given else None
    containers = rule.extra_containers.of(list, root, own)
    template = Field(default, written.where, written.steps) if default else written
    return Role(
        name=_name(rule, own),
        count=count,
        origin=own,
        template=with_containers(template, containers, rule.extra_init_containers.of(list, root, own)),
        open_template=partial(opened, steps=written.steps[len(root.steps) :], default=default),
        late=rule.late.of(bool, root, own),
        rank=tuple((label, times.of(int, root, own)) for label, times in rule.rank),
        first_index=rule.first_index.of(int, root, own),
        is_as_in_kueue=not containers,
        rule=rule,
    )


def declared_roles(declaration: Declaration, root: Field) -> Iterator[Role]:
    """Some may have no pods. One that also has no template of its own is left out."""
    for rule in declaration.pod_sets:
        for own in filter(lambda each: each.given, fields_at(root, rule.at)):
            role = _role(rule, root, own)
            if role.count or field_at(own, rule.template).given:
                yield role
