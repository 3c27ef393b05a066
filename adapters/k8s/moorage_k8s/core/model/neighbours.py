"""Which pods stand in another's way: by anti-affinity, or by using the same volume claim.

Placement knows of anti-affinity only through tokens. A pod set holds side a of the token of each term that it has, and
side b of the token of each term that selects it. A node lists the tokens of the pods in its domains that admission does
not count there. Until some pod has a term, there is nothing to match.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping

from moorage.manifests.pod_terms import PodTerm
from moorage.model.config import NAMESPACE_NAME_LABEL
from moorage.model.fleet import HOSTNAME, Node
from moorage.model.matching import SIDE_A, SIDE_B
from moorage.model.value import replace
from moorage_k8s.core.model.indexes import set_member, unindex
from moorage_k8s.core.model.objects import Labels, Pod

# A node label's key and value.
_Domain = tuple[str, str]
# A namespace and a name.
ClaimName = tuple[str, str]
# Whether it is a workload or a pod, and its uid.
_Holder = tuple[bool, str]


def _index_labels(term: PodTerm) -> list[tuple[str, str] | None]:
    """Labels of which each pod that the term selects has one. None stands for any pod."""
    rule = next((each for each in term.selector.requirements if each.operator == "In"), None)
    return [(rule.key, value) for value in set(rule.values)] if rule else [None]


def token_for(term: PodTerm, has: bool, selected: bool) -> str:
    return term.token if has and selected else term.token + (SIDE_A if has else SIDE_B)


class Neighbours:
    def __init__(self, nodes: Mapping[str, Node] | None = None) -> None:
        self._nodes = {} if nodes is None else nodes
        self._namespaces: dict[str, Mapping[str, str]] = {}
        # The pods that are on a node, and those of them whose bind is only under way.
        self._placed: dict[str, Pod] = {}
        self._assumed: dict[str, Pod] = {}
        self._holders: dict[PodTerm, set[_Holder]] = {}
        self._declared: dict[str, set[PodTerm]] = {}
        self._by_label: dict[tuple[str, str] | None, set[PodTerm]] = {}
        self.by_token: dict[str, PodTerm] = {}
        # By topology key, value and token side: the uids of pods. And the same by pod, to take them out again.
        self._domains: dict[str, dict[str, dict[str, set[str]]]] = {}
        self._entries: dict[str, set[tuple[_Domain, str]]] = {}
        self._claim_users: dict[ClaimName, set[str]] = {}
        self._claimants_by_node: dict[str, set[str]] = {}
        # The pods with these labels are to be matched again. That waits, so that many new terms share one pass.
        self._stale_labels: set[tuple[str, str] | None] = set()
        self._namespaces_changed = False
        # What has changed since it was last taken.
        self._changed_domains: set[_Domain] = set()
        self._changed_nodes: set[str] = set()
        self.new_terms: set[PodTerm] = set()
        self.changed_claims: set[ClaimName] = set()

    # Updates from the cache.

    def follow(self, uid: str, pod: Pod | None) -> None:
        """None for a pod that is gone."""
        if pod is None or pod.node:
            self._assumed.pop(uid, None)
        self._place(uid, pod if pod and pod.occupies else self._assumed.get(uid))

    def assume(self, pod: Pod, node: str) -> None:
        """Counts a pod on its node from when its bind is sent, so that no other is bound against it meanwhile."""
        if pod.uid not in self._placed:
            assumed = self._assumed[pod.uid] = replace(pod, node=node)
            self._place(pod.uid, assumed)

    def stop_assuming(self, uid: str) -> None:
        if self._assumed.pop(uid, None):
            self._place(uid, None)

    def declare(self, workload: str, terms: Iterable[PodTerm]) -> None:
        """A workload's terms count until it is forgotten, also while it has no pods."""
        for term in terms:
            self._declared.setdefault(workload, set()).add(term)
            self._hold(term, (True, workload))

    def forget(self, workload: str) -> None:
        for term in self._declared.pop(workload, ()):
            self._release(term, (True, workload))

    def follow_node(self, occupants: Iterable[Pod]) -> None:
        """The node of these pods has come, gone or changed its labels."""
        for pod in occupants if self._holders else ():
            self._enter(pod.uid)

    def namespace_relabelled(self, name: str, labels: Mapping[str, str]) -> None:
        if labels:
            self._namespaces[name] = labels
        else:
            self._namespaces.pop(name, None)
        self._namespaces_changed = True

    def take_changed_nodes(self) -> set[str]:
        """The nodes whose tokens or attached volumes may have changed."""
        self._catch_up()
        names, self._changed_nodes = self._changed_nodes, set()
        domains, self._changed_domains = self._changed_domains, set()
        for key in {key for key, _ in domains}:
            names.update(name for name, node in self._nodes.items() if (key, node.labels.get(key)) in domains)
        return names

    # Queries.

    def selects(self, term: PodTerm, namespace: str, labels: Mapping[str, str]) -> bool:
        return term.selects(labels, namespace, self._namespaces.get(namespace) or {NAMESPACE_NAME_LABEL: namespace})

    def terms_selecting(self, namespace: str, labels: Labels) -> set[PodTerm]:
        likely = [term for label in (None, *labels) for term in self._by_label.get(label, ())]
        as_mapping = dict(labels) if likely else {}
        return {term for term in likely if self.selects(term, namespace, as_mapping)}

    def tokens_on(self, node: Node, is_counted: Callable[[Pod, str], bool]) -> Iterator[str]:
        """`is_counted` says whether admission knows already that a pod holds a token on this node."""
        self._catch_up()
        for key, values in self._domains.items():
            for token, uids in values.get(node.labels[key], {}).items() if key in node.labels else ():
                if not all(is_counted(self._placed[uid], token) for uid in uids):
                    yield token

    def conflicting_pod(self, pod: Pod, node: Node) -> Pod | None:
        """A pod that required anti-affinity, its own or the other's, keeps this one away from on this node."""
        if not self._holders:
            return None
        self._catch_up()
        opposed = [(term, SIDE_B) for term in pod.rules.terms]
        opposed += [(term, SIDE_A) for term in self.terms_selecting(pod.namespace, pod.labels)]
        for term, side in opposed:
            if not term.soft and term.key in node.labels:
                near = self._domains.get(term.key, {}).get(node.labels[term.key], {})
                if uid := next((each for each in near.get(term.token + side, ()) if each != pod.uid), None):
                    return self._placed[uid]
        return None

    def users_of(self, namespace: str, claim: str) -> list[Pod]:
        return [self._placed[uid] for uid in sorted(self._claim_users.get((namespace, claim), ()))]

    def pods_with_claims_on(self, node: str) -> list[Pod]:
        return [self._placed[uid] for uid in self._claimants_by_node.get(node, ())]

    def _place(self, uid: str, new: Pod | None) -> None:
        old = self._placed.pop(uid, None)
        if new:
            self._placed[uid] = new
        if old and new and (old.node, old.labels, old.rules) == (new.node, new.labels, new.rules):
            return
        for pod, present in ((old, False), (new, True)):
            if pod and pod.claims:
                self._count_claims(pod, present)
        kept = [term for term in new.rules.terms if not term.soft] if new else []
        for term in kept:
            self._hold(term, (False, uid))
        if self._holders or self._entries:
            self._enter(uid)
        for term in old.rules.terms if old else ():
            if not (term.soft or term in kept):
                self._release(term, (False, uid))

    def _count_claims(self, pod: Pod, present: bool) -> None:
        self._changed_nodes.add(pod.node)
        set_member(self._claimants_by_node, pod.node, pod.uid, present)
        for name in pod.claims:
            self.changed_claims.add((pod.namespace, name))
            set_member(self._claim_users, (pod.namespace, name), pod.uid, present)

    def _hold(self, term: PodTerm, holder: _Holder) -> None:
        is_new = term not in self._holders
        self._holders.setdefault(term, set()).add(holder)
        if not is_new:
            return
        self.by_token[term.token] = term
        self.new_terms.add(term)
        self._index(term, present=True)

    def _release(self, term: PodTerm, holder: _Holder) -> None:
        set_member(self._holders, term, holder, False)
        if term not in self._holders:
            del self.by_token[term.token]
            self.new_terms.discard(term)
            self._index(term, present=False)

    def _index(self, term: PodTerm, present: bool) -> None:
        for label in _index_labels(term):
            set_member(self._by_label, label, term, present)
            self._stale_labels.add(label)

    def _catch_up(self) -> None:
        if self._namespaces_changed:
            self._namespaces_changed = False
            for term in (each for each in self._holders if each.namespace_selector is not None):
                self.new_terms.add(term)
                self._stale_labels.update(_index_labels(term))
        if stale := self._stale_labels:
            self._stale_labels = set()
            for uid, pod in self._placed.items():
                if None in stale or not stale.isdisjoint(pod.labels):
                    self._enter(uid)

    def _enter(self, uid: str) -> None:
        """Brings up to date under which tokens, and in which domains, a pod is listed."""
        pod, entries = self._placed.get(uid), set()
        if pod and (node := self._nodes.get(pod.node)):
            sides = [(term, SIDE_A) for term in pod.rules.terms if not term.soft]
            sides += [(term, SIDE_B) for term in self.terms_selecting(pod.namespace, pod.labels)]
            labels = node.labels
            entries = {((term.key, labels[term.key]), term.token + side) for term, side in sides if term.key in labels}
        before = self._entries.pop(uid, set())
        if entries:
            self._entries[uid] = entries
        for domain, token in before ^ entries:
            self._list(uid, domain, token, present=(domain, token) in entries)

    def _list(self, uid: str, domain: _Domain, token: str, present: bool) -> None:
        key, value = domain
        tokens = self._domains.setdefault(key, {}).setdefault(value, {})
        set_member(tokens, token, uid, present)
        if key == HOSTNAME and value in self._nodes:
            self._changed_nodes.add(value)
        elif len(tokens.get(token, ())) <= 2:
            # Among more pods than these, one more or less changes no node's tokens.
            self._changed_domains.add(domain)
        if not tokens:
            unindex(self._domains, key, value)
