"""The first tables."""

import uuid

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "odf_activation",
        sa.Column("id", sa.String(length=36), nullable=False),
        sa.Column("dag_id", sa.Text(), nullable=False),
        sa.Column("flow_id", sa.String(length=36), nullable=False),
        sa.Column("run_id", sa.String(length=36), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index(("ix_odf_activation_dag_id"), "odf_activation", ["dag_id"])
    op.create_index(("ix_odf_activation_run_id"), "odf_activation", ["run_id"])
    op.create_table(
        "odf_binding",
        sa.Column("dag_id", sa.Text(), nullable=False),
        sa.Column("flow_id", sa.String(length=36), nullable=False),
        sa.Column("target_id", sa.String(length=36), nullable=False),
        sa.Column("bound_at", sa.DateTime(), nullable=False),
        sa.Column("wake_at", sa.DateTime(), nullable=True),
        sa.Column("paused", sa.Boolean(), nullable=False),
        sa.Column("dag_paused", sa.Boolean(), nullable=False),
        sa.Column("stopped", sa.Boolean(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("dag_id"),
        sa.UniqueConstraint("flow_id", "target_id", name="uq_odf_binding_pair"),
    )
    op.create_index(("ix_odf_binding_dag_paused"), "odf_binding", ["dag_paused"])
    op.create_index(("ix_odf_binding_paused"), "odf_binding", ["paused"])
    op.create_index(("ix_odf_binding_target_id"), "odf_binding", ["target_id"])
    op.create_index(("ix_odf_binding_wake_at"), "odf_binding", ["wake_at"])
    op.create_table(
        "odf_commit",
        sa.Column("task_id", sa.String(length=36), nullable=False),
        sa.Column("run_id", sa.String(length=36), nullable=False),
        sa.Column("dataset_id", sa.String(length=36), nullable=False),
        sa.Column("old_head", sa.Text(), nullable=True),
        sa.Column("new_head", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("task_id"),
    )
    op.create_index(("ix_odf_commit_dataset_id"), "odf_commit", ["dataset_id"])
    op.create_index(("ix_odf_commit_run_id"), "odf_commit", ["run_id"])
    op.create_table(
        "odf_event",
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), autoincrement=True, nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("serial"),
    )
    op.create_table(
        "odf_head",
        sa.Column("resource_id", sa.String(length=36), nullable=False),
        sa.Column("stale", sa.Boolean(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("resource_id"),
    )
    op.create_index(("ix_odf_head_stale"), "odf_head", ["stale"])
    op.create_table(
        "odf_node",
        sa.Column("id", sa.String(length=36), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
        sa.Column("leader", sa.Text(), nullable=True),
        sa.Column("lease_expires_at", sa.DateTime(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "odf_resource",
        sa.Column("id", sa.String(length=36), nullable=False),
        sa.Column("type", sa.Text(), nullable=False),
        sa.Column("account", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("name_key", sa.Text(), nullable=False),
        sa.Column("live_key", sa.Text(), nullable=True),
        sa.Column("sort_key", sa.Text(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=True),
        sa.Column("did", sa.Text(), nullable=True),
        sa.Column("labels", sa.JSON(), nullable=False),
        sa.Column("annotations", sa.JSON(), nullable=False),
        sa.Column("owner_references", sa.JSON(), nullable=False),
        sa.Column("raw_spec", sa.JSON(), nullable=False),
        sa.Column("secrets", sa.Text(), nullable=True),
        sa.Column("pins", sa.JSON(), nullable=False),
        sa.Column("generation", sa.Integer(), nullable=False),
        sa.Column("status_generation", sa.BigInteger(), nullable=False),
        sa.Column("reconciled_generation", sa.Integer(), nullable=True),
        sa.Column("reconciled_at", sa.DateTime(), nullable=True),
        sa.Column("phase", sa.Text(), nullable=False),
        sa.Column("conditions", sa.JSON(), nullable=False),
        sa.Column("created_at", sa.DateTime(), nullable=False),
        sa.Column("updated_at", sa.DateTime(), nullable=False),
        sa.Column("deletion_requested_at", sa.DateTime(), nullable=True),
        sa.Column("deleted_at", sa.DateTime(), nullable=True),
        sa.Column("origin", sa.Text(), nullable=False),
        sa.Column("file", sa.Text(), nullable=True),
        sa.Column("applier", sa.JSON(), nullable=False),
        sa.Column("broken_edit", sa.Text(), nullable=True),
        sa.Column("location", sa.Text(), nullable=True),
        sa.Column("paused", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
        sa.UniqueConstraint("live_key"),
    )
    op.create_index(("ix_odf_resource_deleted_at"), "odf_resource", ["deleted_at"])
    op.create_index("ix_odf_resource_listing", "odf_resource", ["type", "sort_key"])
    op.create_index(("ix_odf_resource_name_key"), "odf_resource", ["name_key"])
    op.create_index(("ix_odf_resource_revision"), "odf_resource", ["revision"])
    op.create_table(
        "odf_run",
        sa.Column("serial", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), autoincrement=True, nullable=False),
        sa.Column("id", sa.String(length=36), nullable=False),
        sa.Column("dag_id", sa.Text(), nullable=False),
        sa.Column("flow_id", sa.String(length=36), nullable=True),
        sa.Column("stage", sa.Text(), nullable=False),
        sa.Column("wake_at", sa.DateTime(), nullable=True),
        sa.Column("blocked_on", sa.String(length=36), nullable=True),
        sa.Column("writes", sa.JSON(), nullable=False),
        sa.Column("finished_at", sa.DateTime(), nullable=True),
        sa.Column("state", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("serial"),
        sa.UniqueConstraint("id"),
    )
    op.create_index(("ix_odf_run_blocked_on"), "odf_run", ["blocked_on"])
    op.create_index("ix_odf_run_current", "odf_run", ["dag_id", "stage"])
    op.create_index("ix_odf_run_due", "odf_run", ["stage", "wake_at"])
    op.create_index(("ix_odf_run_finished_at"), "odf_run", ["finished_at"])
    op.create_index(("ix_odf_run_flow_id"), "odf_run", ["flow_id"])
    op.create_table(
        "odf_tombstone",
        sa.Column("name_key", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("name_key"),
    )
    node = sa.table("odf_node", sa.column("id"), sa.column("revision"))
    op.execute(node.insert().values(id=str(uuid.uuid4()), revision=0))
