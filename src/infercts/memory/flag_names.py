"""llama-server's flags that the estimator does not read."""

# They size no buffer.
_INERT_SWITCHES = """
    --cache-idle-slots --no-cache-idle-slots --context-shift --no-context-shift --perf --no-perf -e
    --escape --no-escape -sp --special --warmup --no-warmup --spm-infill --ignore-eos -cb
    --cont-batching -nocb --no-cont-batching --check-tensors --reuse-port --cors-credentials
    --no-cors-credentials --ui-mcp-proxy --webui-mcp-proxy --no-ui-mcp-proxy --no-webui-mcp-proxy
    -ag --agent -no-ag --no-agent --ui --webui --no-ui --no-webui --cache-prompt --no-cache-prompt
    --metrics --props --slots --no-slots --models-autoload --no-models-autoload --jinja --no-jinja
    --reasoning-preserve --no-reasoning-preserve --skip-chat-parsing --no-skip-chat-parsing
    --prefill-assistant --no-prefill-assistant --lora-init-without-apply --log-disable --log-jsonl
    --no-log-jsonl -v --verbose --log-verbose --offline --log-prefix --no-log-prefix
    --log-timestamps --no-log-timestamps --mlock --repack -nr --no-repack
    --spec-draft-backend-sampling --ui-mcp-proxy-allow-private-urls --allow-unauthenticated-tools
    --connect --media-allow-private-urls
"""
_INERT_OPTIONS = """
    -t --threads -tb --threads-batch -C --cpu-mask -Cr --cpu-range --cpu-strict --prio --poll -Cb
    --cpu-mask-batch -Crb --cpu-range-batch --cpu-strict-batch --prio-batch --poll-batch -lcs
    --lookup-cache-static -lcd --lookup-cache-dynamic -n --predict --n-predict --keep -cms
    --checkpoint-min-step -p --prompt -f --file -r --reverse-prompt --samplers -s --seed
    --sampler-seq --sampling-seq --temp --temperature --top-k --top-p --min-p --top-nsigma
    --top-n-sigma --xtc-probability --xtc-threshold --typical --typical-p --repeat-last-n
    --repeat-penalty --presence-penalty --frequency-penalty --dry-multiplier --dry-base
    --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker --adaptive-target
    --adaptive-decay --dynatemp-range --dynatemp-exp --mirostat --mirostat-lr --mirostat-ent -l
    --logit-bias --grammar --grammar-file -j --json-schema -jf --json-schema-file --rope-scaling
    --rope-scale --rope-freq-base --rope-freq-scale --yarn-orig-ctx --yarn-ext-factor
    --yarn-attn-factor --yarn-beta-slow --yarn-beta-fast -dt --defrag-thold --video-fps
    --video-timestamp-interval --video-ffmpeg-dir --numa -a --alias --tags -hft --hf-token
    --embd-normalize --host --port --path --cors-origins --cors-methods --cors-headers --api-prefix
    --ui-config --webui-config --ui-config-file --webui-config-file --tools --tools-runtime
    --mcp-servers-config --mcp-servers-json --api-key --api-key-file --ssl-key-file --ssl-cert-file
    --chat-template-kwargs -to --timeout --sse-ping-interval --threads-http --cache-reuse
    --slot-save-path --media-path --reasoning-format -rea --reasoning --reasoning-effort
    --reasoning-budget --reasoning-budget-message --chat-template --chat-template-file -sps
    --slot-prompt-similarity --sleep-idle-seconds --log-file --log-prompts-dir --log-colors -lv
    --verbosity --log-verbosity --spec-draft-threads -td --threads-draft --spec-draft-threads-batch
    -tbd --threads-batch-draft --spec-draft-cpu-mask -Cd --cpu-mask-draft --spec-draft-cpu-range
    -Crd --cpu-range-draft --spec-draft-cpu-strict --cpu-strict-draft --spec-draft-prio --prio-draft
    --spec-draft-poll --poll-draft --spec-draft-n-min --draft-min --draft-n-min --spec-draft-p-split
    --draft-p-split --spec-draft-p-min --draft-p-min --spec-ngram-mod-n-min --spec-ngram-mod-n-match
    --spec-ngram-simple-size-n --spec-ngram-simple-min-hits --spec-ngram-map-k-size-n
    --spec-ngram-map-k-min-hits --spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-min-hits
    --spec-draft-cpu-mask-batch -Cbd --cpu-mask-batch-draft --spec-draft-cpu-strict-batch
    --cpu-strict-batch-draft --spec-draft-prio-batch --prio-batch-draft --spec-draft-poll-batch
    --poll-batch-draft --moe-cache-cpu-share --control-vector-layer-range --connect-code
    --models-memory-margin --spec-synth-len --spec-synth-rates --spec-draft-sampling
    --spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits --tts-lang --tts-voice
"""
# They do size something, which is not modelled.
_UNMODELLED_SWITCHES = """
    -bs --backend-sampling --no-spec-draft-backend-sampling --embd-gemma-default
    --fim-qwen-1.5b-default --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-7b-spec
    --fim-qwen-14b-spec --fim-qwen-30b-default --gpt-oss-20b-default --gpt-oss-120b-default
    --vision-gemma-4b-default --vision-gemma-12b-default
"""
_UNMODELLED_OPTIONS = """
    --lora --lora-scaled --control-vector --control-vector-scaled --override-kv --pooling
    --image-min-tokens --image-max-tokens --mtmd-batch-max-tokens -mmu --mmproj-url -mu --model-url
    -dr --docker-repo -cd --ctx-size-draft
"""
# They matter only to a router, which is a server that is given no model.
ROUTER_OPTIONS = ("--models-preset", "--models-dir", "--models-max")

SWITCHES = frozenset((_INERT_SWITCHES + _UNMODELLED_SWITCHES).split())
OPTIONS = frozenset((*_INERT_OPTIONS.split(), *_UNMODELLED_OPTIONS.split(), *ROUTER_OPTIONS))
UNMODELLED = frozenset((_UNMODELLED_SWITCHES + _UNMODELLED_OPTIONS).split())
TWO_VALUES = ("--control-vector-layer-range",)
