SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE TYPE public.studydirection AS ENUM (
    'NOT_SET',
    'MINIMIZE',
    'MAXIMIZE'
);
CREATE TYPE public.trialintermediatevaluetype AS ENUM (
    'FINITE',
    'INF_POS',
    'INF_NEG',
    'NAN'
);
CREATE TYPE public.trialstate AS ENUM (
    'RUNNING',
    'COMPLETE',
    'PRUNED',
    'FAIL',
    'WAITING'
);
CREATE TYPE public.trialvaluetype AS ENUM (
    'FINITE',
    'INF_POS',
    'INF_NEG'
);
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.studies (
    study_id integer NOT NULL,
    study_name character varying(512) NOT NULL
);
CREATE SEQUENCE public.studies_study_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.studies_study_id_seq OWNED BY public.studies.study_id;
CREATE TABLE public.study_directions (
    study_direction_id integer NOT NULL,
    direction public.studydirection NOT NULL,
    study_id integer NOT NULL,
    objective integer NOT NULL
);
CREATE SEQUENCE public.study_directions_study_direction_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.study_directions_study_direction_id_seq OWNED BY public.study_directions.study_direction_id;
CREATE TABLE public.study_system_attributes (
    study_system_attribute_id integer NOT NULL,
    study_id integer,
    key character varying(512),
    value_json text
);
CREATE SEQUENCE public.study_system_attributes_study_system_attribute_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.study_system_attributes_study_system_attribute_id_seq OWNED BY public.study_system_attributes.study_system_attribute_id;
CREATE TABLE public.study_user_attributes (
    study_user_attribute_id integer NOT NULL,
    study_id integer,
    key character varying(512),
    value_json text
);
CREATE SEQUENCE public.study_user_attributes_study_user_attribute_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.study_user_attributes_study_user_attribute_id_seq OWNED BY public.study_user_attributes.study_user_attribute_id;
CREATE TABLE public.trial_heartbeats (
    trial_heartbeat_id integer NOT NULL,
    trial_id integer NOT NULL,
    heartbeat timestamp without time zone NOT NULL
);
CREATE SEQUENCE public.trial_heartbeats_trial_heartbeat_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.trial_heartbeats_trial_heartbeat_id_seq OWNED BY public.trial_heartbeats.trial_heartbeat_id;
CREATE TABLE public.trial_intermediate_values (
    trial_intermediate_value_id integer NOT NULL,
    trial_id integer NOT NULL,
    step integer NOT NULL,
    intermediate_value double precision,
    intermediate_value_type public.trialintermediatevaluetype NOT NULL
);
CREATE SEQUENCE public.trial_intermediate_values_trial_intermediate_value_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.trial_intermediate_values_trial_intermediate_value_id_seq OWNED BY public.trial_intermediate_values.trial_intermediate_value_id;
CREATE TABLE public.trial_params (
    param_id integer NOT NULL,
    trial_id integer,
    param_name character varying(512),
    param_value double precision,
    distribution_json text
);
CREATE SEQUENCE public.trial_params_param_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.trial_params_param_id_seq OWNED BY public.trial_params.param_id;
CREATE TABLE public.trial_system_attributes (
    trial_system_attribute_id integer NOT NULL,
    trial_id integer,
    key character varying(512),
    value_json text
);
CREATE SEQUENCE public.trial_system_attributes_trial_system_attribute_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.trial_system_attributes_trial_system_attribute_id_seq OWNED BY public.trial_system_attributes.trial_system_attribute_id;
CREATE TABLE public.trial_user_attributes (
    trial_user_attribute_id integer NOT NULL,
    trial_id integer,
    key character varying(512),
    value_json text
);
CREATE SEQUENCE public.trial_user_attributes_trial_user_attribute_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.trial_user_attributes_trial_user_attribute_id_seq OWNED BY public.trial_user_attributes.trial_user_attribute_id;
CREATE TABLE public.trial_values (
    trial_value_id integer NOT NULL,
    trial_id integer NOT NULL,
    objective integer NOT NULL,
    value double precision,
    value_type public.trialvaluetype NOT NULL
);
CREATE SEQUENCE public.trial_values_trial_value_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.trial_values_trial_value_id_seq OWNED BY public.trial_values.trial_value_id;
CREATE TABLE public.trials (
    trial_id integer NOT NULL,
    number integer,
    study_id integer,
    state public.trialstate NOT NULL,
    datetime_start timestamp without time zone,
    datetime_complete timestamp without time zone
);
CREATE SEQUENCE public.trials_trial_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.trials_trial_id_seq OWNED BY public.trials.trial_id;
CREATE TABLE public.version_info (
    version_info_id integer NOT NULL,
    schema_version integer,
    library_version character varying(256),
    CONSTRAINT version_info_version_info_id_check CHECK ((version_info_id = 1))
);
ALTER TABLE ONLY public.studies ALTER COLUMN study_id SET DEFAULT nextval('public.studies_study_id_seq'::regclass);
ALTER TABLE ONLY public.study_directions ALTER COLUMN study_direction_id SET DEFAULT nextval('public.study_directions_study_direction_id_seq'::regclass);
ALTER TABLE ONLY public.study_system_attributes ALTER COLUMN study_system_attribute_id SET DEFAULT nextval('public.study_system_attributes_study_system_attribute_id_seq'::regclass);
ALTER TABLE ONLY public.study_user_attributes ALTER COLUMN study_user_attribute_id SET DEFAULT nextval('public.study_user_attributes_study_user_attribute_id_seq'::regclass);
ALTER TABLE ONLY public.trial_heartbeats ALTER COLUMN trial_heartbeat_id SET DEFAULT nextval('public.trial_heartbeats_trial_heartbeat_id_seq'::regclass);
ALTER TABLE ONLY public.trial_intermediate_values ALTER COLUMN trial_intermediate_value_id SET DEFAULT nextval('public.trial_intermediate_values_trial_intermediate_value_id_seq'::regclass);
ALTER TABLE ONLY public.trial_params ALTER COLUMN param_id SET DEFAULT nextval('public.trial_params_param_id_seq'::regclass);
ALTER TABLE ONLY public.trial_system_attributes ALTER COLUMN trial_system_attribute_id SET DEFAULT nextval('public.trial_system_attributes_trial_system_attribute_id_seq'::regclass);
ALTER TABLE ONLY public.trial_user_attributes ALTER COLUMN trial_user_attribute_id SET DEFAULT nextval('public.trial_user_attributes_trial_user_attribute_id_seq'::regclass);
ALTER TABLE ONLY public.trial_values ALTER COLUMN trial_value_id SET DEFAULT nextval('public.trial_values_trial_value_id_seq'::regclass);
ALTER TABLE ONLY public.trials ALTER COLUMN trial_id SET DEFAULT nextval('public.trials_trial_id_seq'::regclass);
INSERT INTO public.alembic_version VALUES ('v3.2.0.a');
INSERT INTO public.studies VALUES (1, 'study');
INSERT INTO public.study_directions VALUES (1, 'MAXIMIZE', 1, 0);
INSERT INTO public.study_user_attributes VALUES (1, 1, 'manifest', '{"format": 1, "autotune_version": "0.1.0", "created": "2026-12-25T16:33:07+00:00", "spec": {"input_tokens": 32, "output_tokens": 12, "slo": "tpot_p95=30ms", "probe_time": "0.5s", "model": "/srv/example/model", "budget": "5m", "set": {"tensor-parallel-size": 1, "max-num-seqs": 16, "max-num-batched-tokens": 2048, "gpu-memory-utilization": 0.9, "enforce-eager": false, "max-cudagraph-capture-size": 128, "dtype": "auto", "kv-cache-dtype": "auto", "quantization": null, "enable-prefix-caching": true}, "space": {"flavour": {"values": ["c"]}}, "name": "study"}, "model_revision": null, "workload": "chat: on average 32 tokens in and 12 out", "workload_digest": "712bf13b471dddf3", "device": "NVIDIA H100 80GB HBM3", "gpus": 1, "driver": "580.65", "engines": {"vllm": {"executable": "/srv/example/bin/vllm", "version": "0.33.0", "on_path": true, "environment": {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}}}, "context": 8192, "space": {"engine": ["vllm"], "vllm/flavour": ["c"]}, "limits": "tpot_p95=30ms", "reference": null, "baseline": null, "dropped_engines": {}, "notes": [], "spent_s": 0.0, "outcome": null}');
INSERT INTO public.study_user_attributes VALUES (2, 1, 'confirmation/0', '{"number": 0, "config": {"engine": "vllm", "knobs": {"flavour": "c", "max-model-len": 8192, "tensor-parallel-size": 1, "max-num-seqs": 16, "max-num-batched-tokens": 2048, "gpu-memory-utilization": 0.9, "enforce-eager": false, "max-cudagraph-capture-size": 128, "dtype": "auto", "kv-cache-dtype": "auto", "quantization": null, "enable-prefix-caching": true}}, "role": "confirmation", "flags": {"flavour": "c", "max-model-len": 8192, "tensor-parallel-size": 1, "max-num-seqs": 16, "max-num-batched-tokens": 2048, "gpu-memory-utilization": 0.9, "enforce-eager": false, "max-cudagraph-capture-size": 128, "dtype": "auto", "kv-cache-dtype": "auto", "enable-prefix-caching": true}, "gpus_per_replica": 1, "replicas": 1, "lossy": false, "state": "complete", "command": ["/srv/example/bin/vllm", "serve", "/srv/example/model", "--flavour", "c", "--max-model-len", "8192", "--tensor-parallel-size", "1", "--max-num-seqs", "16", "--max-num-batched-tokens", "2048", "--gpu-memory-utilization", "0.9", "--no-enforce-eager", "--max-cudagraph-capture-size", "128", "--dtype", "auto", "--kv-cache-dtype", "auto", "--enable-prefix-caching", "--host", "127.0.0.1", "--port", "22769"], "devices": ["vm:0"], "started_s": 3.7648518350000018, "ended_s": 4.508806902999993, "memory": null, "startup": {"seconds": 0.3125680029999671, "kv_cache_gib": null, "kv_cache_tokens": 400000, "context": 8192, "actual": {}}, "quality": null, "probes": [{"load": 16.0, "output_tok_per_s": 3494.3310300240437, "ttft_ms": {"p50": 11.150843500018937, "p95": 13.46713035000846, "p99": 14.871238790001376, "mean": 11.574513052630365}, "tpot_ms": {"p50": 3.9776537272731813, "p95": 4.088593345454166, "p99": 4.157477204546157, "mean": 3.963390239234562}, "e2e_ms": {"p50": 54.91788150001753, "p95": 57.28544140001475, "p99": 57.445436860019186, "mean": 55.17180568421054}, "judged_ms": {"tpot_p95": 4.088593345454166}, "requests_ok": 38, "requests_failed": 0, "output_tokens": 456, "window_s": 0.12551276400000688, "overloaded": false, "errors": {}, "notes": [], "telemetry": {"gpu_busy": 0.9, "memory_busy": 0.5, "memory_used_gib": 0.0, "clock_share": 0.9, "host_busy": 0.92, "running": 16.0, "waiting": 0.0}}], "best": {"load": 16.0, "output_tok_per_s": 3494.3310300240437, "ttft_ms": {"p50": 11.150843500018937, "p95": 13.46713035000846, "p99": 14.871238790001376, "mean": 11.574513052630365}, "tpot_ms": {"p50": 3.9776537272731813, "p95": 4.088593345454166, "p99": 4.157477204546157, "mean": 3.963390239234562}, "e2e_ms": {"p50": 54.91788150001753, "p95": 57.28544140001475, "p99": 57.445436860019186, "mean": 55.17180568421054}, "judged_ms": {"tpot_p95": 4.088593345454166}, "requests_ok": 38, "requests_failed": 0, "output_tokens": 456, "window_s": 0.12551276400000688, "overloaded": false, "errors": {}, "notes": [], "telemetry": {"gpu_busy": 0.9, "memory_busy": 0.5, "memory_used_gib": 0.0, "clock_share": 0.9, "host_busy": 0.92, "running": 16.0, "waiting": 0.0}}, "score": 3494.3310300240437, "bottleneck": null, "failure": null, "after_trials": 2}');
INSERT INTO public.study_user_attributes VALUES (3, 1, 'confirmation/1', '{"number": 1, "config": {"engine": "vllm", "knobs": {"flavour": null, "max-model-len": 8192, "tensor-parallel-size": 1, "max-num-seqs": 16, "max-num-batched-tokens": 2048, "gpu-memory-utilization": 0.9, "enforce-eager": false, "max-cudagraph-capture-size": 128, "dtype": "auto", "kv-cache-dtype": "auto", "quantization": null, "enable-prefix-caching": true}}, "role": "confirmation", "flags": {"max-model-len": 8192, "tensor-parallel-size": 1, "max-num-seqs": 16, "max-num-batched-tokens": 2048, "gpu-memory-utilization": 0.9, "enforce-eager": false, "max-cudagraph-capture-size": 128, "dtype": "auto", "kv-cache-dtype": "auto", "enable-prefix-caching": true}, "gpus_per_replica": 1, "replicas": 1, "lossy": false, "state": "complete", "command": ["/srv/example/bin/vllm", "serve", "/srv/example/model", "--max-model-len", "8192", "--tensor-parallel-size", "1", "--max-num-seqs", "16", "--max-num-batched-tokens", "2048", "--gpu-memory-utilization", "0.9", "--no-enforce-eager", "--max-cudagraph-capture-size", "128", "--dtype", "auto", "--kv-cache-dtype", "auto", "--enable-prefix-caching", "--host", "127.0.0.1", "--port", "27510"], "devices": ["vm:0"], "started_s": 4.536296543999981, "ended_s": 5.5323471309999945, "memory": null, "startup": {"seconds": 0.2848256280000214, "kv_cache_gib": null, "kv_cache_tokens": 400000, "context": 8192, "actual": {}}, "quality": null, "probes": [{"load": 16.0, "output_tok_per_s": 1335.2352221815488, "ttft_ms": {"p50": 11.823451000026353, "p95": 15.125859250014173, "p99": 16.30511032001607, "mean": 12.431321531256145}, "tpot_ms": {"p50": 11.894079272728028, "p95": 12.201357890907616, "p99": 12.292872759089423, "mean": 11.853296911931821}, "e2e_ms": {"p50": 142.597588000001, "p95": 145.96516135000854, "p99": 146.9271817700121, "mean": 142.81758756250616}, "judged_ms": {"tpot_p95": 12.201357890907616}, "requests_ok": 32, "requests_failed": 0, "output_tokens": 384, "window_s": 0.2897877369999833, "overloaded": false, "errors": {}, "notes": [], "telemetry": {"gpu_busy": 0.9, "memory_busy": 0.5, "memory_used_gib": 0.0, "clock_share": 0.9, "host_busy": 1.0, "running": 16.0, "waiting": 0.0}}], "best": {"load": 16.0, "output_tok_per_s": 1335.2352221815488, "ttft_ms": {"p50": 11.823451000026353, "p95": 15.125859250014173, "p99": 16.30511032001607, "mean": 12.431321531256145}, "tpot_ms": {"p50": 11.894079272728028, "p95": 12.201357890907616, "p99": 12.292872759089423, "mean": 11.853296911931821}, "e2e_ms": {"p50": 142.597588000001, "p95": 145.96516135000854, "p99": 146.9271817700121, "mean": 142.81758756250616}, "judged_ms": {"tpot_p95": 12.201357890907616}, "requests_ok": 32, "requests_failed": 0, "output_tokens": 384, "window_s": 0.2897877369999833, "overloaded": false, "errors": {}, "notes": [], "telemetry": {"gpu_busy": 0.9, "memory_busy": 0.5, "memory_used_gib": 0.0, "clock_share": 0.9, "host_busy": 1.0, "running": 16.0, "waiting": 0.0}}, "score": 1335.2352221815488, "bottleneck": null, "failure": null, "after_trials": 2}');
INSERT INTO public.trial_params VALUES (1, 1, 'engine', 0, '{"name": "CategoricalDistribution", "attributes": {"choices": ["vllm"]}}');
INSERT INTO public.trial_params VALUES (2, 2, 'vllm/flavour', 0, '{"name": "CategoricalDistribution", "attributes": {"choices": ["c"]}}');
INSERT INTO public.trial_params VALUES (3, 2, 'engine', 0, '{"name": "CategoricalDistribution", "attributes": {"choices": ["vllm"]}}');
INSERT INTO public.trial_system_attributes VALUES (1, 1, 'constraints:works_within_limits', '0.0');
INSERT INTO public.trial_system_attributes VALUES (2, 2, 'constraints:works_within_limits', '0.0');
INSERT INTO public.trial_user_attributes VALUES (1, 1, 'record', '{"number": 0, "config": {"engine": "vllm", "knobs": {"flavour": null, "max-model-len": 8192, "tensor-parallel-size": 1, "max-num-seqs": 16, "max-num-batched-tokens": 2048, "gpu-memory-utilization": 0.9, "enforce-eager": false, "max-cudagraph-capture-size": 128, "dtype": "auto", "kv-cache-dtype": "auto", "quantization": null, "enable-prefix-caching": true}}, "role": "default", "flags": {"max-model-len": 8192, "tensor-parallel-size": 1, "max-num-seqs": 16, "max-num-batched-tokens": 2048, "gpu-memory-utilization": 0.9, "enforce-eager": false, "max-cudagraph-capture-size": 128, "dtype": "auto", "kv-cache-dtype": "auto", "enable-prefix-caching": true}, "gpus_per_replica": 1, "replicas": 1, "lossy": false, "state": "complete", "command": ["/srv/example/bin/vllm", "serve", "/srv/example/model", "--max-model-len", "8192", "--tensor-parallel-size", "1", "--max-num-seqs", "16", "--max-num-batched-tokens", "2048", "--gpu-memory-utilization", "0.9", "--no-enforce-eager", "--max-cudagraph-capture-size", "128", "--dtype", "auto", "--kv-cache-dtype", "auto", "--enable-prefix-caching", "--host", "127.0.0.1", "--port", "24551"], "devices": ["vm:0"], "started_s": 0.002850627999976041, "ended_s": 2.6836962200000016, "memory": {"total_gib": 79.18999999947846, "weights_gib": 14.95703125, "activations_gib": 0.2265625, "graphs_gib": 0.3375, "runtime_gib": 0.25, "kv_cache_gib": 55.49990624953062}, "startup": {"seconds": 0.32465796000002456, "kv_cache_gib": null, "kv_cache_tokens": 400000, "context": 8192, "actual": {}}, "quality": null, "probes": [{"load": 16.0, "output_tok_per_s": 1344.2815910373056, "ttft_ms": {"p50": 11.562939999976152, "p95": 14.706390799977953, "p99": 15.205394079993082, "mean": 12.058094457139694}, "tpot_ms": {"p50": 11.960851545454302, "p95": 12.065716381815927, "p99": 12.113250236364841, "mean": 11.886221948052093}, "e2e_ms": {"p50": 142.88920000001326, "p95": 144.63861250001742, "p99": 146.20237593999263, "mean": 142.8065358857128}, "judged_ms": {"tpot_p95": 12.065716381815927}, "requests_ok": 35, "requests_failed": 0, "output_tokens": 420, "window_s": 0.3116229620000013, "overloaded": false, "errors": {}, "notes": [], "telemetry": {"gpu_busy": 0.9, "memory_busy": 0.5, "memory_used_gib": 0.0, "clock_share": 0.9, "host_busy": 1.0, "running": 16.0, "waiting": 0.0}}], "best": {"load": 16.0, "output_tok_per_s": 1344.2815910373056, "ttft_ms": {"p50": 11.562939999976152, "p95": 14.706390799977953, "p99": 15.205394079993082, "mean": 12.058094457139694}, "tpot_ms": {"p50": 11.960851545454302, "p95": 12.065716381815927, "p99": 12.113250236364841, "mean": 11.886221948052093}, "e2e_ms": {"p50": 142.88920000001326, "p95": 144.63861250001742, "p99": 146.20237593999263, "mean": 142.8065358857128}, "judged_ms": {"tpot_p95": 12.065716381815927}, "requests_ok": 35, "requests_failed": 0, "output_tokens": 420, "window_s": 0.3116229620000013, "overloaded": false, "errors": {}, "notes": [], "telemetry": {"gpu_busy": 0.9, "memory_busy": 0.5, "memory_used_gib": 0.0, "clock_share": 0.9, "host_busy": 1.0, "running": 16.0, "waiting": 0.0}}, "score": 1344.2815910373056, "bottleneck": "batch cap", "failure": null, "after_trials": null}');
INSERT INTO public.trial_user_attributes VALUES (3, 2, 'record', '{"number": 1, "config": {"engine": "vllm", "knobs": {"flavour": "c", "max-model-len": 8192, "tensor-parallel-size": 1, "max-num-seqs": 16, "max-num-batched-tokens": 2048, "gpu-memory-utilization": 0.9, "enforce-eager": false, "max-cudagraph-capture-size": 128, "dtype": "auto", "kv-cache-dtype": "auto", "quantization": null, "enable-prefix-caching": true}}, "role": "candidate", "flags": {"flavour": "c", "max-model-len": 8192, "tensor-parallel-size": 1, "max-num-seqs": 16, "max-num-batched-tokens": 2048, "gpu-memory-utilization": 0.9, "enforce-eager": false, "max-cudagraph-capture-size": 128, "dtype": "auto", "kv-cache-dtype": "auto", "enable-prefix-caching": true}, "gpus_per_replica": 1, "replicas": 1, "lossy": false, "state": "complete", "command": ["/srv/example/bin/vllm", "serve", "/srv/example/model", "--flavour", "c", "--max-model-len", "8192", "--tensor-parallel-size", "1", "--max-num-seqs", "16", "--max-num-batched-tokens", "2048", "--gpu-memory-utilization", "0.9", "--no-enforce-eager", "--max-cudagraph-capture-size", "128", "--dtype", "auto", "--kv-cache-dtype", "auto", "--enable-prefix-caching", "--host", "127.0.0.1", "--port", "22892"], "devices": ["vm:0"], "started_s": 2.904101964000006, "ended_s": 3.6183873269999935, "memory": {"total_gib": 79.18999999947846, "weights_gib": 14.95703125, "activations_gib": 0.2265625, "graphs_gib": 0.3375, "runtime_gib": 0.25, "kv_cache_gib": 48.828125}, "startup": {"seconds": 0.1675399060000018, "kv_cache_gib": null, "kv_cache_tokens": 400000, "context": 8192, "actual": {}}, "quality": null, "probes": [{"load": 16.0, "output_tok_per_s": 3436.438204224226, "ttft_ms": {"p50": 11.352998500001377, "p95": 13.22864570000206, "p99": 13.963539120036899, "mean": 11.600238147058704}, "tpot_ms": {"p50": 3.984686454543862, "p95": 4.204935218183953, "p99": 4.450908106364761, "mean": 3.9944897566846085}, "e2e_ms": {"p50": 55.00294000000849, "p95": 57.71178205002059, "p99": 60.17510035001636, "mean": 55.53962547058939}, "judged_ms": {"tpot_p95": 4.204935218183953}, "requests_ok": 34, "requests_failed": 0, "output_tokens": 408, "window_s": 0.12178527000003214, "overloaded": false, "errors": {}, "notes": [], "telemetry": {"gpu_busy": 0.9, "memory_busy": 0.5, "memory_used_gib": 0.0, "clock_share": 0.9, "host_busy": 1.0, "running": 16.0, "waiting": 0.0}}], "best": {"load": 16.0, "output_tok_per_s": 3436.438204224226, "ttft_ms": {"p50": 11.352998500001377, "p95": 13.22864570000206, "p99": 13.963539120036899, "mean": 11.600238147058704}, "tpot_ms": {"p50": 3.984686454543862, "p95": 4.204935218183953, "p99": 4.450908106364761, "mean": 3.9944897566846085}, "e2e_ms": {"p50": 55.00294000000849, "p95": 57.71178205002059, "p99": 60.17510035001636, "mean": 55.53962547058939}, "judged_ms": {"tpot_p95": 4.204935218183953}, "requests_ok": 34, "requests_failed": 0, "output_tokens": 408, "window_s": 0.12178527000003214, "overloaded": false, "errors": {}, "notes": [], "telemetry": {"gpu_busy": 0.9, "memory_busy": 0.5, "memory_used_gib": 0.0, "clock_share": 0.9, "host_busy": 1.0, "running": 16.0, "waiting": 0.0}}, "score": 3436.438204224226, "bottleneck": "batch cap", "failure": null, "after_trials": null}');
INSERT INTO public.trial_values VALUES (1, 1, 0, 1344.2815910373056, 'FINITE');
INSERT INTO public.trial_values VALUES (2, 2, 0, 3436.438204224226, 'FINITE');
INSERT INTO public.trials VALUES (1, 0, 1, 'COMPLETE', '2026-12-25 16:33:18.160016', '2026-12-25 16:33:20.965993');
INSERT INTO public.trials VALUES (2, 1, 1, 'COMPLETE', '2026-12-25 16:33:21.030672', '2026-12-25 16:33:21.839466');
INSERT INTO public.version_info VALUES (1, 12, '5.1.0');
SELECT pg_catalog.setval('public.studies_study_id_seq', 1, true);
SELECT pg_catalog.setval('public.study_directions_study_direction_id_seq', 1, true);
SELECT pg_catalog.setval('public.study_system_attributes_study_system_attribute_id_seq', 1, false);
SELECT pg_catalog.setval('public.study_user_attributes_study_user_attribute_id_seq', 3, true);
SELECT pg_catalog.setval('public.trial_heartbeats_trial_heartbeat_id_seq', 1, false);
SELECT pg_catalog.setval('public.trial_intermediate_values_trial_intermediate_value_id_seq', 1, false);
SELECT pg_catalog.setval('public.trial_params_param_id_seq', 3, true);
SELECT pg_catalog.setval('public.trial_system_attributes_trial_system_attribute_id_seq', 2, true);
SELECT pg_catalog.setval('public.trial_user_attributes_trial_user_attribute_id_seq', 4, true);
SELECT pg_catalog.setval('public.trial_values_trial_value_id_seq', 2, true);
SELECT pg_catalog.setval('public.trials_trial_id_seq', 2, true);
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.studies
    ADD CONSTRAINT studies_pkey PRIMARY KEY (study_id);
ALTER TABLE ONLY public.study_directions
    ADD CONSTRAINT study_directions_pkey PRIMARY KEY (study_direction_id);
ALTER TABLE ONLY public.study_directions
    ADD CONSTRAINT study_directions_study_id_objective_key UNIQUE (study_id, objective);
ALTER TABLE ONLY public.study_system_attributes
    ADD CONSTRAINT study_system_attributes_pkey PRIMARY KEY (study_system_attribute_id);
ALTER TABLE ONLY public.study_system_attributes
    ADD CONSTRAINT study_system_attributes_study_id_key_key UNIQUE (study_id, key);
ALTER TABLE ONLY public.study_user_attributes
    ADD CONSTRAINT study_user_attributes_pkey PRIMARY KEY (study_user_attribute_id);
ALTER TABLE ONLY public.study_user_attributes
    ADD CONSTRAINT study_user_attributes_study_id_key_key UNIQUE (study_id, key);
ALTER TABLE ONLY public.trial_heartbeats
    ADD CONSTRAINT trial_heartbeats_pkey PRIMARY KEY (trial_heartbeat_id);
ALTER TABLE ONLY public.trial_heartbeats
    ADD CONSTRAINT trial_heartbeats_trial_id_key UNIQUE (trial_id);
ALTER TABLE ONLY public.trial_intermediate_values
    ADD CONSTRAINT trial_intermediate_values_pkey PRIMARY KEY (trial_intermediate_value_id);
ALTER TABLE ONLY public.trial_intermediate_values
    ADD CONSTRAINT trial_intermediate_values_trial_id_step_key UNIQUE (trial_id, step);
ALTER TABLE ONLY public.trial_params
    ADD CONSTRAINT trial_params_pkey PRIMARY KEY (param_id);
ALTER TABLE ONLY public.trial_params
    ADD CONSTRAINT trial_params_trial_id_param_name_key UNIQUE (trial_id, param_name);
ALTER TABLE ONLY public.trial_system_attributes
    ADD CONSTRAINT trial_system_attributes_pkey PRIMARY KEY (trial_system_attribute_id);
ALTER TABLE ONLY public.trial_system_attributes
    ADD CONSTRAINT trial_system_attributes_trial_id_key_key UNIQUE (trial_id, key);
ALTER TABLE ONLY public.trial_user_attributes
    ADD CONSTRAINT trial_user_attributes_pkey PRIMARY KEY (trial_user_attribute_id);
ALTER TABLE ONLY public.trial_user_attributes
    ADD CONSTRAINT trial_user_attributes_trial_id_key_key UNIQUE (trial_id, key);
ALTER TABLE ONLY public.trial_values
    ADD CONSTRAINT trial_values_pkey PRIMARY KEY (trial_value_id);
ALTER TABLE ONLY public.trial_values
    ADD CONSTRAINT trial_values_trial_id_objective_key UNIQUE (trial_id, objective);
ALTER TABLE ONLY public.trials
    ADD CONSTRAINT trials_pkey PRIMARY KEY (trial_id);
ALTER TABLE ONLY public.version_info
    ADD CONSTRAINT version_info_pkey PRIMARY KEY (version_info_id);
CREATE UNIQUE INDEX ix_studies_study_name ON public.studies USING btree (study_name);
CREATE INDEX ix_trials_study_id ON public.trials USING btree (study_id);
ALTER TABLE ONLY public.study_directions
    ADD CONSTRAINT study_directions_study_id_fkey FOREIGN KEY (study_id) REFERENCES public.studies(study_id);
ALTER TABLE ONLY public.study_system_attributes
    ADD CONSTRAINT study_system_attributes_study_id_fkey FOREIGN KEY (study_id) REFERENCES public.studies(study_id);
ALTER TABLE ONLY public.study_user_attributes
    ADD CONSTRAINT study_user_attributes_study_id_fkey FOREIGN KEY (study_id) REFERENCES public.studies(study_id);
ALTER TABLE ONLY public.trial_heartbeats
    ADD CONSTRAINT trial_heartbeats_trial_id_fkey FOREIGN KEY (trial_id) REFERENCES public.trials(trial_id);
ALTER TABLE ONLY public.trial_intermediate_values
    ADD CONSTRAINT trial_intermediate_values_trial_id_fkey FOREIGN KEY (trial_id) REFERENCES public.trials(trial_id);
ALTER TABLE ONLY public.trial_params
    ADD CONSTRAINT trial_params_trial_id_fkey FOREIGN KEY (trial_id) REFERENCES public.trials(trial_id);
ALTER TABLE ONLY public.trial_system_attributes
    ADD CONSTRAINT trial_system_attributes_trial_id_fkey FOREIGN KEY (trial_id) REFERENCES public.trials(trial_id);
ALTER TABLE ONLY public.trial_user_attributes
    ADD CONSTRAINT trial_user_attributes_trial_id_fkey FOREIGN KEY (trial_id) REFERENCES public.trials(trial_id);
ALTER TABLE ONLY public.trial_values
    ADD CONSTRAINT trial_values_trial_id_fkey FOREIGN KEY (trial_id) REFERENCES public.trials(trial_id);
ALTER TABLE ONLY public.trials
    ADD CONSTRAINT trials_study_id_fkey FOREIGN KEY (study_id) REFERENCES public.studies(study_id);
