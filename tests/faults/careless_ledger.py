"""The `moorage` command with a ledger that lets any leader write, to show that the checks notice."""

from moorage_cli.main import main
from moorage_ledger import leases, writes


def without(statement, check, instead):
    assert statement.count(check) == 1, "the epoch is no longer checked in this way"
    return statement.replace(check, instead)


if __name__ == "__main__":
    # Commits are numbered within an epoch, so their numbers are part of the check.
    writes._COMMIT = without(writes._COMMIT, "epoch = $1 AND epoch > 0 AND last_commit + 1 = $2", "$1::bigint > 0")
    leases._RENEW = without(leases._RENEW, "epoch = $1", "$1::bigint > 0")
    main()
