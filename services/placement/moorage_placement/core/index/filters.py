"""Which nodes a pod may use, however full they are, and which rule keeps it off the others."""

import numpy as np

from moorage.model.fleet import Node, Selector, Toleration
from moorage.model.matching import affinity_allows, unmatched_label, untolerated
from moorage.model.placement import ExclusionRule
from moorage.model.value import Value
from moorage_placement.core.index.fleet import Fleet

Objection = tuple[ExclusionRule, str]


class Rules(Value, frozen=True):
    labels: tuple[str, ...] = ()
    node_selector: dict[str, str] = {}
    node_affinity: tuple[Selector, ...] = ()
    tolerations: tuple[Toleration, ...] = ()

    def objection(self, node: Node) -> Objection | None:
        if self.node_selector and (key := unmatched_label(self.node_selector, node.labels)):
            return ExclusionRule.NODE_SELECTOR, key
        if self.node_affinity and not affinity_allows(self.node_affinity, node):
            return ExclusionRule.NODE_AFFINITY, ""
        if node.taints and (taint := untolerated(node.taints, self.tolerations)):
            return ExclusionRule.TAINT, taint.key
        for key in self.labels:
            if key not in node.labels:
                return ExclusionRule.MISSING_LABEL, key
        return None


class Sieve:
    """The verdict of one set of rules on every slot: 0 for allowed, or else an objection's number."""

    def __init__(self, rules: Rules, fleet: Fleet) -> None:
        self._rules = rules
        self._fleet = fleet
        self._mark = -1
        self.number_of: dict[Objection | None, int] = {None: 0}
        self.verdicts = np.zeros(0, np.int32)

    def _verdict(self, node: Node) -> int:
        objection = self._rules.objection(node)
        return self.number_of.setdefault(objection, len(self.number_of)) if objection else 0

    def catch_up(self) -> None:
        log, nodes = self._fleet.relabelled, self._fleet.nodes
        if self._mark == log.end:
            return
        changed = log.since(self._mark)
        if changed is None:
            self.verdicts = np.fromiter(map(self._verdict, nodes), np.int32, len(nodes))
        else:
            self.verdicts = np.pad(self.verdicts, (0, len(nodes) - len(self.verdicts)))
            for slot in sorted(changed):
                self.verdicts[slot] = self._verdict(nodes[slot])
        self._mark = log.end
