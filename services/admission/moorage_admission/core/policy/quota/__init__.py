"""The policy of quota: borrowing, reclaim, priorities and fair sharing."""
