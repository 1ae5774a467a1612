"""Who acts."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

NODE_ACCOUNT = "node"


@dataclass(frozen=True)
class Principal:
    """A user, a service account, the node itself or nobody.

    :param account: the owner of a service account; for a user or the node, their own account
    :param admin: an administrator in Airflow, and therefore of the node
    :param signed_in: a person making a request now, as opposed to a task acting in their name
    """

    type: Literal["Node", "User", "ServiceAccount", "Anonymous"]
    name: str
    account: str
    admin: bool = False
    signed_in: bool = False

    @classmethod
    def user(cls, name: str, *, admin: bool = False, signed_in: bool = False) -> Principal:
        return cls("User", name.lower(), name.lower(), admin, signed_in)

    def __str__(self) -> str:
        if self.type == "ServiceAccount":
            return f"ServiceAccount:{self.account}/{self.name}"
        return "Anonymous" if self.type == "Anonymous" else f"{self.type}:{self.name}"


NODE = Principal("Node", NODE_ACCOUNT, NODE_ACCOUNT, admin=True)
ANONYMOUS = Principal("Anonymous", "", "")
