"""What keeps strangers out of the baseline, which trials do without, in the terms of the engine that is exported."""

from dataclasses import dataclass

from autotune.engines import ENGINES
from autotune.records import Knobs
from autotune.secrets import reference, variable_for
from autotune.spec.deployed.record import Deployed
from autotune.spec.deployed.site import DEVICE_VARIABLES

_API_KEYS = [engine.api_key for engine in ENGINES.values()]
# Every format passes the hub's token on, and a public model needs none.
_OPTIONAL = ("HF_TOKEN", "--hf-token", *DEVICE_VARIABLES)
_TLS_FILES = {"ssl-certfile": "/etc/ssl/engine/tls.crt", "ssl-keyfile": "/etc/ssl/engine/tls.key"}


@dataclass(frozen=True)
class Protections:
    flags: Knobs
    environment: dict[str, str]
    # The variables whose values are not stored. An export does not start without them.
    required: list[str]
    # The certificate and its key, if it speaks TLS.
    tls: list[str]

    @classmethod
    def of(cls, baseline: Deployed | None, engine: str) -> "Protections":
        if baseline is None:
            return cls({}, {}, [], [])
        command = baseline.parsed
        own = ENGINES[baseline.engine].understand(command).knobs
        withheld = [name.replace("_", "-") if name[0] == "-" else name for name in command.withheld]
        secrets = [ENGINES[engine].api_key for name in withheld if name in _API_KEYS]
        if baseline.engine == engine:
            secrets += [name for name in withheld if name not in (*_OPTIONAL, *_API_KEYS)]
        flags: Knobs = {name[2:]: reference(variable_for(name)) for name in secrets if name[0] == "-"}
        required = [variable_for(name) if name[0] == "-" else name for name in dict.fromkeys(secrets)]
        if not (own.get("ssl") or own.get("ssl-certfile")):
            return cls(flags, {}, required, [])
        files = {name: str(own.get(name) or own.get("ssl-certfile") or usual) for name, usual in _TLS_FILES.items()}
        if engine != "lmdeploy":
            return cls(flags | files, {}, required, list(files.values()))
        variables = {name.upper().replace("-", "_"): path for name, path in files.items()}
        required = [name for name in required if name not in variables]
        return cls(flags | {"ssl": True}, variables, required, list(files.values()))
