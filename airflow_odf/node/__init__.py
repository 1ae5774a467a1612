"""The ODF node: store, apply, triggers, runs, authorization, controller. Private to the package."""
