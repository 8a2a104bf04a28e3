"""The `Map` contract and the maps that meet it."""
