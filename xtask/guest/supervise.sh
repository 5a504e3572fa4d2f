# Runs the command as a child of process 1, and reports to the host over virtio ports:
# 1 is standard output, 2 is standard error, and 3 takes "started" and then the exit status.
set -e
export PATH=/usr/sbin:/usr/bin:/sbin:/bin
cd /run/guest

# share TAG FOLDER
share() {
    mkdir -p "$2"
    mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=mmap "$1" "$2"
}

# The kernel rewrites its own code while it boots and loads modules, which QEMU 7.2 can get wrong
# when a second emulated CPU runs that code meanwhile. So the second CPU starts only now.
echo 1 >/sys/devices/system/cpu/cpu1/online

. ./network.sh
. ./shares.sh
ulimit -l unlimited

# A port can be opened only once, so /dev/stdout works only if the command writes to pipes.
mkfifo stdout stderr
cat stdout >"$(echo /dev/vport*p1)" &
cat stderr >"$(echo /dev/vport*p2)" &
exec 3>"$(echo /dev/vport*p3)"

group=/sys/fs/cgroup/command
mkdir $group
echo started >&3
status=0
(
    echo 0 >$group/cgroup.procs
    exec /bin/sh command.sh </dev/null >stdout 2>stderr 3>&-
) || status=$?

# Whatever the command left running would hold the pipes open.
echo 1 >$group/cgroup.kill
wait
sync
echo $status >&3

# The host stops the machine.
exec sleep infinity
