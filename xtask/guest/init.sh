#!/bin/busybox sh
# The guest's first process: makes a writable view of the host's files the root.
# Any failure ends it, which stops the kernel and leaves the reason on the console.
set -e
/bin/busybox --install -s /bin

for module in /modules/*; do
    insmod "$module"
done

mkdir /host /scratch /merged
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t tmpfs scratch /scratch
mkdir /scratch/changes /scratch/work
mount -t overlay -o lowerdir=/host,upperdir=/scratch/changes,workdir=/scratch/work overlay /merged

# /tmp stays the host's, as a checkout or a target folder may be there.
cd /merged
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
mount -t tmpfs tmpfs run
mount -t devtmpfs devtmpfs dev
mkdir dev/pts dev/shm
mount -t devpts devpts dev/pts
mount -t tmpfs tmpfs dev/shm
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
hostname guest

cp -r /guest run/guest
cd /
exec switch_root /merged /bin/sh /run/guest/supervise.sh
