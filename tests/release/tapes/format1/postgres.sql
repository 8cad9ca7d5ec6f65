-- The tables that the release of format 1 made on PostgreSQL, from pg_dump --schema-only.
CREATE TABLE teamtape_batches (
    name text NOT NULL,
    spent text NOT NULL
);
CREATE TABLE teamtape_eval_items (
    evaluation text NOT NULL,
    "position" bigint NOT NULL,
    repeat bigint NOT NULL,
    run_id text,
    session_id text,
    status text NOT NULL,
    cause text,
    error text,
    content text,
    reused_members text,
    failed_members text,
    model_calls bigint,
    tool_calls bigint,
    input_tokens bigint,
    output_tokens bigint,
    estimated bigint,
    cost double precision,
    duration double precision,
    reused_model_calls bigint,
    reused_tool_calls bigint,
    reused_input_tokens bigint,
    reused_output_tokens bigint,
    reused_estimated bigint,
    reused_cost double precision,
    reused_duration double precision
);
CREATE TABLE teamtape_eval_rows (
    evaluation text NOT NULL,
    "position" bigint NOT NULL,
    id text NOT NULL,
    input text NOT NULL,
    target text NOT NULL,
    state text NOT NULL,
    data text NOT NULL
);
CREATE TABLE teamtape_eval_scores (
    evaluation text NOT NULL,
    "position" bigint NOT NULL,
    repeat bigint NOT NULL,
    scorer text NOT NULL,
    value double precision,
    error text
);
CREATE TABLE teamtape_evaluations (
    name text NOT NULL,
    key text NOT NULL,
    team text NOT NULL,
    created_at double precision NOT NULL,
    updated_at double precision NOT NULL,
    repeats bigint NOT NULL,
    regenerated_from text,
    reused_from text,
    halted text,
    setup text NOT NULL,
    scorers text NOT NULL
);
CREATE TABLE teamtape_events (
    session bigint NOT NULL,
    top bigint NOT NULL,
    "position" bigint NOT NULL,
    at double precision NOT NULL,
    path text NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE teamtape_format (
    version integer
);
CREATE TABLE teamtape_leases (
    owner text NOT NULL,
    renewed_at double precision NOT NULL
);
CREATE TABLE teamtape_runs (
    run_id text NOT NULL,
    session bigint NOT NULL,
    top bigint NOT NULL,
    name text NOT NULL,
    user_id text,
    turn bigint NOT NULL,
    slot bigint NOT NULL,
    needs text,
    batch text,
    created_at double precision NOT NULL,
    status text NOT NULL,
    epoch bigint NOT NULL,
    owner text,
    control text NOT NULL
);
CREATE TABLE teamtape_sessions (
    key bigint NOT NULL,
    session_id text,
    user_id text,
    parent bigint,
    created_at double precision NOT NULL,
    updated_at double precision NOT NULL,
    "position" bigint NOT NULL,
    turns bigint NOT NULL,
    state text NOT NULL,
    lineage text NOT NULL
);
CREATE TABLE teamtape_texts (
    digest text NOT NULL,
    uses bigint NOT NULL,
    body bytea NOT NULL
);
CREATE TABLE teamtape_turns (
    session bigint NOT NULL,
    turn bigint NOT NULL,
    "position" bigint NOT NULL,
    answers text NOT NULL,
    member text
);
ALTER TABLE ONLY teamtape_batches
    ADD CONSTRAINT teamtape_batches_pkey PRIMARY KEY (name);
ALTER TABLE ONLY teamtape_eval_items
    ADD CONSTRAINT teamtape_eval_items_pkey PRIMARY KEY (evaluation, "position", repeat);
ALTER TABLE ONLY teamtape_eval_rows
    ADD CONSTRAINT teamtape_eval_rows_pkey PRIMARY KEY (evaluation, "position");
ALTER TABLE ONLY teamtape_eval_scores
    ADD CONSTRAINT teamtape_eval_scores_pkey PRIMARY KEY (evaluation, "position", repeat, scorer);
ALTER TABLE ONLY teamtape_evaluations
    ADD CONSTRAINT teamtape_evaluations_pkey PRIMARY KEY (name);
ALTER TABLE ONLY teamtape_leases
    ADD CONSTRAINT teamtape_leases_pkey PRIMARY KEY (owner);
ALTER TABLE ONLY teamtape_runs
    ADD CONSTRAINT teamtape_runs_pkey PRIMARY KEY (run_id);
ALTER TABLE ONLY teamtape_sessions
    ADD CONSTRAINT teamtape_sessions_pkey PRIMARY KEY (key);
ALTER TABLE ONLY teamtape_sessions
    ADD CONSTRAINT teamtape_sessions_session_id_key UNIQUE (session_id);
ALTER TABLE ONLY teamtape_texts
    ADD CONSTRAINT teamtape_texts_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY teamtape_turns
    ADD CONSTRAINT teamtape_turns_pkey PRIMARY KEY (session, turn, "position");
CREATE UNIQUE INDEX teamtape_eval_rows_by_id ON teamtape_eval_rows USING btree (evaluation, id);
CREATE UNIQUE INDEX teamtape_events_by_run ON teamtape_events USING btree (session, top, "position");
CREATE INDEX teamtape_runs_by_need ON teamtape_runs USING btree (needs) WHERE (needs IS NOT NULL);
CREATE INDEX teamtape_runs_by_owner ON teamtape_runs USING btree (owner, status) WHERE (owner IS NOT NULL);
CREATE INDEX teamtape_runs_by_status ON teamtape_runs USING btree (status, created_at) WHERE (status <> 'COMPLETED'::text);
CREATE INDEX teamtape_runs_by_time ON teamtape_runs USING btree (created_at);
CREATE INDEX teamtape_runs_by_turn ON teamtape_runs USING btree (session, turn);
CREATE INDEX teamtape_runs_by_user ON teamtape_runs USING btree (user_id, created_at) WHERE (user_id IS NOT NULL);
CREATE INDEX teamtape_sessions_by_parent ON teamtape_sessions USING btree (parent) WHERE (parent IS NOT NULL);
CREATE INDEX teamtape_sessions_by_user ON teamtape_sessions USING btree (user_id, key) WHERE (user_id IS NOT NULL);
INSERT INTO teamtape_format VALUES (1);
