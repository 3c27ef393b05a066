"""Which nodes a pod may use, however full they are, and which rule keeps it off the others."""

import numpy as np

from moorage.model.fleet import Node, Selector, Toleration
from moorage.model.matching import affinity_allows, unmatched_label, untolerated
from moorage.model.placement import ExclusionRule
from moorage.model.value import Value
from moorage_placement.core.index.fleet import Fleet

Rejection = tuple[ExclusionRule, str]


class NodeRules(Value, frozen=True):
    labels: tuple[str, ...] = ()
    node_selector: dict[str, str] = {}
    node_affinity: tuple[Selector, ...] = ()
    tolerations: tuple[Toleration, ...] = ()

    def rejection(self, node: Node) -> Rejection | None:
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


class NodeFilter:
    """The result of one set of rules for each node id: 0 if it passes, or else the code of its rejection."""

    def __init__(self, rules: NodeRules, fleet: Fleet) -> None:
        self._rules = rules
        self._fleet = fleet
        self._cursor = -1
        self.code_of: dict[Rejection | None, int] = {None: 0}
        self.codes = np.zeros(0, np.int32)

    def _code(self, node: Node) -> int:
        rejection = self._rules.rejection(node)
        return self.code_of.setdefault(rejection, len(self.code_of)) if rejection else 0

    def catch_up(self) -> None:
        log, nodes = self._fleet.relabelled, self._fleet.nodes
        if self._cursor == log.end:
            return
        changed = log.since(self._cursor)
        if changed is None:
            self.codes = np.fromiter(map(self._code, nodes), np.int32, len(nodes))
        else:
            self.codes = np.pad(self.codes, (0, len(nodes) - len(self.codes)))
            for node_id in sorted(changed):
                self.codes[node_id] = self._code(nodes[node_id])
        self._cursor = log.end
