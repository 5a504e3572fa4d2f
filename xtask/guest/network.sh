# Two cables to the network namespace "peer", with a software RDMA device on the near end of each.

# cable NEAR FAR
cable() {
    ip link add "$1" mtu 9000 type veth peer name "$2" mtu 9000 netns peer
}

ip netns add peer
cable veth0 veth1
cable veth2 veth3

ip -batch - <<END
address add 192.0.2.1/24 dev veth0
address add 2001:db8::1/64 dev veth0 nodad
address add 198.51.100.1/24 dev veth2
link set lo up
link set veth0 up
link set veth2 up
END

ip -netns peer -batch - <<END
address add 192.0.2.2/24 dev veth1
address add 2001:db8::2/64 dev veth1 nodad
address add 198.51.100.2/24 dev veth3
link set lo up
link set veth1 up
link set veth3 up
END

rdma link add rxe0 type rxe netdev veth0
rdma link add siw0 type siw netdev veth2
