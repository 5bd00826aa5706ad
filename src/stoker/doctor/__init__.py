"""`stoker doctor`: says why a script's loaders fail or are slow, and what to change.

The script's processes (`agent`) write `records` to a `folder`, while a `session` in the doctor's
own process bounds their time. `analysis` is a pure function from the records to a `report`, which
`formats` write out.
"""
