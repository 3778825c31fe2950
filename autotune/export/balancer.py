"""The nginx that spreads requests over several replicas."""

import json

IMAGE = "nginx:1.28-alpine"
SESSION_HEADER = "X-Session-ID"
# Each stream takes two file descriptors. The settings travel in a variable, so that an export is one file.
START = 'ulimit -n "$(ulimit -Hn)" && printf %s "$NGINX_CONF" > nginx.conf && exec nginx -p "$PWD" -c nginx.conf'


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def nginx_conf(listen: str, replicas: list[str], by_session: bool, tls: list[str]) -> str:
    """It writes only to its working folder, so any user can run it. Buffering would hold back streamed tokens."""
    # A request whose key is empty goes to each replica in turn.
    method = f"hash $http_{SESSION_HEADER.lower().replace('-', '_')} consistent" if by_session else "least_conn"
    servers = "".join(f"    server {replica};\n" for replica in replicas)
    secure = " ssl; ssl_certificate {}; ssl_certificate_key {}".format(*map(json.dumps, tls)) if tls else ""
    return f"""\
daemon off;
pid nginx.pid;
error_log stderr;
events {{ worker_connections 32768; }}
http {{
  access_log off;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
  upstream replicas {{
    {method};
{servers}  }}
  server {{
    listen {listen}{secure};
    client_max_body_size 100m;
    location / {{
      proxy_pass {"https" if tls else "http"}://replicas;
      proxy_http_version 1.1;
      proxy_buffering off;
      proxy_request_buffering off;
      proxy_read_timeout 1h;
    }}
  }}
}}
"""
