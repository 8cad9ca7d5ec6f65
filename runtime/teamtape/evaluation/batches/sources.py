"""What `reuse=`, `trust=`, `force=` and `offline=` draw on."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from teamtape.engine.spec import SpecTree
from teamtape.evaluation.results import Evaluation, info_or_raise
from teamtape.schema.base import digest
from teamtape.schema.errors import ConfigurationError, bad_value, check_id, check_type, nearest
from teamtape.schema.messages import Reuse
from teamtape.stores import evaluations
from teamtape.stores.db import Db
from teamtape.stores.evaluation_records import OFFLINE, Heading, Item
from teamtape.stores.evaluations import Earlier


class Sources:
    """Replies are found by index. An item draws on one earlier run too, where the index alone cannot serve."""

    def __init__(self, name: str, db: Db, tree: SpecTree, options: Mapping[str, Any]) -> None:
        self._name, self._db, self._team = name, db, tree.spec.name
        given, offline = options.get("reuse"), options.get("offline", False)
        self.force, self.trust = names_in("force", options.get("force")), names_in("trust", options.get("trust"))
        self.names = self._named(given)
        self._check_members(tree, bool(given or offline), offline)
        anywhere = given is True or (offline and not self.names)
        self.reuse = (
            Reuse(evaluations=self.names, anywhere=anywhere, force=self.force, offline=offline)
            if anywhere or self.names
            else None
        )
        self.term = True if given is True else self.names[0] if len(self.names) == 1 else list(self.names) or None
        self._trusted = {name: each for name, each in endpoints_of(tree).items() if name in self.trust}
        self._headings: list[Heading] | None = None

    def _named(self, given: Any) -> tuple[str, ...]:
        listed = () if isinstance(given, bool | None) else given if isinstance(given, list | tuple) else [given]
        for each in listed:
            if not isinstance(each, Evaluation | str):
                raise bad_value("reuse", each, "an evaluation, or its name, a list of those, or True")
            if isinstance(each, Evaluation) and not evaluations.same_place(each.db, self._db):
                raise ConfigurationError(
                    f"The evaluation {each.name!r} is in another database than this one would be. Pass db=reuse.db."
                )
        names = tuple(dict.fromkeys(each if isinstance(each, str) else each.name for each in listed))
        if self._name in names:
            raise ConfigurationError(f"{self._name!r} cannot reuse itself. Give this evaluation a new name.")
        return names

    def _check_members(self, tree: SpecTree, reuses: bool, offline: bool) -> None:
        known = [each.spec.name for each in tree.walk()]
        for keyword, names, what in (("force", self.force, "must run again"), ("trust", self.trust, "may skip")):
            if names and not reuses:
                raise ConfigurationError(f"{keyword} names the members that reuse= {what}, and there is no reuse=.")
            for name in names:
                if name not in known:
                    raise ConfigurationError(
                        f"{keyword} names {name!r}, which is not in {known[0]}. {nearest(name, known)}"
                    )
        if known[0] in self.trust and known[0] not in known[1:]:
            raise ConfigurationError(f"trust names members, and {known[0]!r} is what is being evaluated.")
        if both := sorted({*self.force} & {*self.trust}):
            raise ConfigurationError(f"{both[0]!r} is in both force and trust.")
        if self.force and offline:
            raise ConfigurationError("force asks models again, and offline=True forbids that.")

    async def check(self) -> None:
        """That the named ones exist. A regeneration's source is added, for its users' replies."""
        if self.reuse and self.names:
            headings = await self._candidates()
            for name in {*self.names} - {heading.name for heading in headings}:
                await info_or_raise(self._db, name)
            behind = [heading.regenerated_from for heading in headings if heading.regenerated_from]
            self.reuse = self.reuse.model_copy(update={"evaluations": tuple(dict.fromkeys([*self.names, *behind]))})

    async def _candidates(self) -> list[Heading]:
        """In the order of preference."""
        if self._headings is None:
            found = await evaluations.read_headings(self._db, self.names or None)
            others = [each for each in found if each.team == self._team and each.name != self._name]
            self._headings = sorted(found, key=lambda each: self.names.index(each.name)) if self.names else others
        return self._headings

    async def bases(self, items: Sequence[Item]) -> dict[tuple[str, int], Earlier]:
        if not (self.trust or self.names):
            return {}
        candidates = [each for each in await self._candidates() if self.names or self._asked_the_same_endpoints(each)]
        return await self._first_of(items, candidates, lambda heading: bool(self.trust) or not _is_indexed(heading))

    def _asked_the_same_endpoints(self, heading: Heading) -> bool:
        """For the trusted members. One that named its sources may hold replies from any."""
        then, has_named = heading.setup.get("endpoints"), (heading.setup.get("sources") or {}).get("evaluations")
        return (
            then is not None and not has_named and all(then.get(name) == each for name, each in self._trusted.items())
        )

    async def counterpart(self, item: Item) -> Earlier | None:
        """The run that the item was most likely meant to repeat."""
        return (await self._first_of([item], await self._candidates(), lambda heading: True)).get(
            (item.id, item.repeat)
        )

    async def _first_of(
        self, items: Sequence[Item], headings: list[Heading], is_wanted: Callable[[Heading], bool]
    ) -> dict[tuple[str, int], Earlier]:
        """Each item in the first evaluation that ran it, if that is a wanted one."""
        missing, found = {(item.id, item.repeat) for item in items}, dict[tuple[str, int], Earlier]()
        for heading in headings if any(map(is_wanted, headings)) else ():
            runs = await evaluations.read_runs_of(self._db, heading.key, {id for id, _ in missing})
            here = {key: run for key, run in runs.items() if key in missing and run.cause != OFFLINE}
            found |= here if is_wanted(heading) else {}
            if not (missing := missing - here.keys()):
                break
        return found


def endpoints_of(tree: SpecTree) -> dict[str, str]:
    """By member, a digest of the servers that it and its own members ask."""
    return {
        each.spec.name: digest([inner.spec.model.endpoint for inner in each.walk() if inner.spec.model])[:8]
        for each in tree.walk()
    }


def _is_indexed(heading: Heading) -> bool:
    """Whether the index has all its replies. Format 1 had none, and a fork does not hold what it keeps."""
    return heading.setup.get("indexed", False) and not (heading.regenerated_from or heading.setup["terms"].get("trust"))


def names_in(keyword: str, given: Iterable[str] | str | None) -> tuple[str, ...]:
    check_type(keyword, given, Iterable, "a list of names")
    names = [given] if isinstance(given, str) else list(given or ())
    for name in names:
        check_id(**{f"Each of {keyword}": "" if name is None else name})
    return tuple(sorted(set(names)))
