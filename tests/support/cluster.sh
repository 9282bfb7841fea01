#!/usr/bin/env bash
# cluster.sh FOLDER IMAGES: a one-node Kubernetes cluster, as root, until it gets SIGTERM.
#
# It has namespaces and cgroups of its own, and writes only in FOLDER. IMAGES is the archive that
# cluster.py saves. FOLDER/pid names a process in the cluster's network, and FOLDER/ready appears
# once the node is ready.
set -euo pipefail
node=10.200.0.1

# Lists each cgroup hierarchy's mount options and folder, and the cgroup of this process in it.
hierarchies() {
  awk -F: '$2 { name = $2; sub("name=", "", name); print $2, "/sys/fs/cgroup/" name, $3 }' \
    /proc/self/cgroup
}

confine() {
  # Below our own cgroups, so that the cluster keeps to any limit that we have.
  mapfile -t cgroups < <(hierarchies | awk -v own=$$ '{ print $2 $3 "/fedgant-cluster-" own }')
  trap clean_up EXIT
  mkdir "${cgroups[@]}"
  (
    for cgroup in "${cgroups[@]}"; do
      for file in cpuset.cpus cpuset.mems; do
        [[ ! -f $cgroup/$file ]] || cat "$cgroup/../$file" >"$cgroup/$file"
      done
      # By default, the whole cluster would get the CPU time of one process.
      [[ ! -f $cgroup/cpu.shares ]] || echo 4096 >"$cgroup/cpu.shares"
      echo $BASHPID >"$cgroup/cgroup.procs"
    done
    exec unshare --net --mount --uts --ipc --cgroup --pid --mount-proc --kill-child \
      "$0" --confined "$@"
  ) &
  echo $! >"$1/pid"
  wait $!
}

clean_up() {
  # The end of its first process ends all that is in a PID namespace.
  for job in $(jobs -p); do kill -KILL "$job"; done
  for _ in {1..60}; do
    find "${cgroups[@]}" -depth -type d -delete 2>/dev/null && break
    mapfile -t cgroups < <(ls -d "${cgroups[@]}")
    sleep 1
  done
}

hide_the_host() {
  hostname node
  for folder in /run /var/lib /var/log /sys/fs/cgroup; do mount -t tmpfs tmpfs $folder; done
  hierarchies | while read -r options folder _; do
    mount --mkdir -t cgroup -o "$options" cgroup "$folder"
  done
  # A kubelet wants these settings, which hold for the whole machine. It is shown copies.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    copy=$(mktemp -p /run)
    echo "${setting#*=}" >"$copy"
    mount --bind "$copy" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared /
  ip link set lo up
  ip link add pods type bridge
  ip address add $node/24 dev pods
  ip link set pods up
  ip route add default dev pods
}

write_configs() {
  openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=node \
    -addext "subjectAltName=IP:$node" 2>/dev/null
  token=$(openssl rand -hex 16)
  echo "$token,admin,admin,system:masters" >tokens.csv
  cat >kubeconfig <<END
apiVersion: v1
kind: Config
clusters: [{name: test, cluster: {server: "https://$node:6443", certificate-authority: cert.pem}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: test, context: {cluster: test, user: admin}}]
current-context: test
END
  mkdir -p cni
  cat >cni/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "pods",
  "ipam": {"type": "host-local", "subnet": "${node%.1}.0/24", "routes": [{"dst": "0.0.0.0/0"}]},
  "isGateway": true}]}
END
  cat >containerd.toml <<END
version = 2
root = "$PWD/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "fedgant-test-pause:latest"
disable_apparmor = true
# When memory runs out, no pod is to outrank the machine's other processes.
restrict_oom_score_adj = true
cni = { bin_dir = "${CNI_PATH:-/usr/lib/cni}", conf_dir = "$PWD/cni" }
END
  cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
volumePluginDir: $PWD/plugins
resolvConf: ""
failSwapOn: false
failCgroupV1: false
protectKernelDefaults: true
oomScoreAdj: 0
# The disk is the machine's, and the images cannot be pulled again.
evictionHard: {memory.available: 1Mi}
imageGCHighThresholdPercent: 100
END
}

start() { { "$@" >"$1.log" 2>&1 || tail --verbose "$1.log" >&2; touch ended; } & }

pause_unless_one_has_ended() { [[ ! -e ended ]] && sleep 1; }

run_cluster() {
  cd "$1"
  hide_the_host
  write_configs
  start containerd --config containerd.toml
  start etcd --data-dir /run/etcd
  start kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address $node \
    --tls-cert-file cert.pem --tls-private-key-file key.pem --token-auth-file tokens.csv \
    --service-account-key-file key.pem --service-account-signing-key-file key.pem \
    --service-account-issuer test --service-cluster-ip-range 10.201.0.0/24 \
    --authorization-mode RBAC --kubelet-preferred-address-types InternalIP
  until kubectl --kubeconfig kubeconfig get --raw /readyz >/dev/null 2>&1; do
    pause_unless_one_has_ended
  done
  ctr --namespace k8s.io images import "$2"
  start kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 \
    --service-account-private-key-file key.pem --flex-volume-plugin-dir plugins \
    --node-monitor-grace-period 10m
  start kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
  start kube-proxy --kubeconfig kubeconfig --conntrack-max-per-core 0 --oom-score-adj 0 \
    --masquerade-all
  start kubelet --kubeconfig kubeconfig --config kubelet.yaml --root-dir "$PWD/kubelet" \
    --cert-dir "$PWD/kubelet" --node-ip $node
  until kubectl --kubeconfig kubeconfig wait --for condition=Ready node/node >/dev/null 2>&1; do
    pause_unless_one_has_ended
  done
  touch ready
  wait -n
}

if [[ $1 == --confined ]]; then run_cluster "${@:2}"; else confine "$@"; fi
