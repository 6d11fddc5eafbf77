"""Which of the ledger's issues are closed."""

import re
from collections.abc import Iterable

from everydevice.github import actions
from everydevice.github.client import Client, GitHubError
from everydevice.github.payloads import IssueState

_NAME = r"(?!\.+/)[\w.-]+"
_ISSUE = rf"/({_NAME})/({_NAME})/(?:issues|pull)/([0-9]+)(?:[/?#].*)?"
_DELETED = 410


def closed_issues(urls: Iterable[str]) -> set[str]:
    """Those of `urls` that name a closed or deleted issue or pull request on GITHUB_SERVER_URL.

    Other addresses are never contacted. An issue that cannot be read is an error, since it may be closed.
    """
    server = actions.variable("GITHUB_SERVER_URL", "the address at which people browse issues")
    host = server.rstrip("/").partition("://")[2]
    pattern = re.compile(rf"https?://(?:www\.)?{re.escape(host)}{_ISSUE}", re.IGNORECASE | re.ASCII)
    spellings: dict[tuple[str, str, int], list[str]] = {}
    for url in urls:
        if match := pattern.fullmatch(url.strip()):
            spellings.setdefault((match[1].lower(), match[2].lower(), int(match[3])), []).append(url)
    client = Client()
    return {url for issue, same in spellings.items() if _is_closed(client, *issue) for url in same}


def _is_closed(client: Client, owner: str, repo: str, number: int) -> bool:
    path = "/repos/{owner}/{repo}/issues/{number}"
    try:
        return client.get(IssueState, path, owner=owner, repo=repo, number=number).state == "closed"
    except GitHubError as error:
        if error.status == _DELETED:
            return True
        raise GitHubError(f"cannot check the issue {owner}/{repo}#{number}: {error}") from None
