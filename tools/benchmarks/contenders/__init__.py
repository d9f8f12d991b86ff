"""Ours and the peers. Most need libraries of their own, and are imported only in their workers."""
