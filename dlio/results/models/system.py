"""What the hosts are, and what they did over time."""

from dlio.documents import Model, means

Series = list[float | None] | None


class Cpu(Model):
    """A host's processors."""

    model: str | None = means("The processors' name.")
    architecture: str = means("Such as `x86_64`.")
    cores: int | None = means("The number of physical cores.")
    threads: int | None = means("The number of logical cores.")
    usable_threads: int | float = means("The logical cores that the ranks' affinity masks and quota leave.")
    governor: str | None = means("The frequency governor.")


class Gpu(Model):
    """An NVIDIA GPU."""

    name: str | None = means("Its model.")
    memory_bytes: int | None = means("Its memory.")
    power_limit_watts: float | None = means("The power limit that is enforced.")
    driver: str = means("The driver's version.")


class Interface(Model):
    """A physical network interface that is not down."""

    name: str = means("The kernel's name for it.")
    bits_per_second: int | None = means("Its speed.")
    mtu: int | None = means("Its largest packet.")


class Storage(Model):
    """What lies under a folder. User names, passwords, keys and tokens become `***`."""

    file_system: str | None = means("The file system's type, or an object store's scheme.")
    mount_point: str | None = means("Where it is mounted.", default=None)
    source: str | None = means("The device or the server.", default=None)
    options: list[str] | None = means(
        "The mount's options, without those that name one client, such as `clientaddr`.", default=None
    )
    size_bytes: int | None = means("The file system's size.", default=None)
    read_ahead_bytes: int | None = means("The kernel's read-ahead for it.", default=None)
    disk_model: str | None = means("The block device's model.", default=None)
    rotational: bool | None = means("Whether the block device spins.", default=None)
    scheduler: str | None = means("The block device's I/O scheduler.", default=None)


class Software(Model):
    """Versions."""

    dlio: str = means("dlio's version.")
    python: str = means("Python's version.")
    numpy: str = means("NumPy's version.")


class HostKind(Model):
    """Hosts that differ only in their names, and by up to 0.5% in memory. `dlio sysinfo` prints the same."""

    hosts: list[str] = means("The hosts' names.")
    product: str | None = means("The maker and the model.")
    os: str | None = means("The distribution.")
    kernel: str = means("The kernel's release.")
    cpu: Cpu = means("The processors.")
    memory_bytes: int = means("The memory that the ranks' cgroup may use.")
    installed_memory_bytes: int | None = means("The host's memory.", default=None)
    gpus: list[Gpu] | None = means("The NVIDIA GPUs, or `null` without a driver that answers.")
    network: list[Interface] = means("The interfaces.")
    data: Storage | None = means("What lies under the dataset, or else under an inference phase's folder.")
    checkpoints: Storage | None = means("What lies under the checkpoints, if the run has any.")
    software: Software = means("The versions that ran.")


class GpuMonitor(Model):
    """One GPU over time."""

    use_percent: Series = means("The share of the time in which a kernel ran.", default=None)
    memory_bytes: Series = means("The memory in use.", default=None)
    power_watts: Series = means("The power drawn.", default=None)


class HostMonitor(Model):
    """One host over time. All series have one length. What could not be measured is `null`."""

    host: str = means("The host's name.")
    started: str = means("When the series begin, in UTC.")
    samples_per_point: int = means(
        "How many samples a point stands for. A series has at most 512 points, and with over 16 hosts fewer, down to "
        "16. A point holds the largest of its sizes, or the mean of its other figures."
    )
    seconds: Series = means("The time since `started`. A point stands for the time since the one before.", default=None)
    cpu_percent: Series = means("The share of all the host's cores that was busy.", default=None)
    iowait_percent: Series = means("The share of the host's cores that was idle with disk I/O pending.", default=None)
    disk_read_bytes_per_second: Series = means(
        "Reads from the host's disks. RAID and LVM are not counted twice.", default=None
    )
    disk_write_bytes_per_second: Series = means("Writes to those disks.", default=None)
    network_receive_bytes_per_second: Series = means(
        "Bytes received on its physical interfaces, or a container's own. Loopback and RDMA are not counted.",
        default=None,
    )
    network_send_bytes_per_second: Series = means("Bytes sent on those interfaces.", default=None)
    process_cpu_percent: Series = means(
        "The CPU use of the host's ranks and their `DataLoader` workers, as `top` gives it: 100% is one core.",
        default=None,
    )
    memory_used_bytes: Series = means("The host's memory that is not available.", default=None)
    page_cache_bytes: Series = means("The host's page cache.", default=None)
    process_virtual_bytes: Series = means("The virtual memory of the ranks and their workers.", default=None)
    process_resident_bytes: Series = means("The resident memory of the ranks and their workers.", default=None)
    process_shared_bytes: Series = means("The shared memory of the ranks and their workers.", default=None)
    gpus: list[GpuMonitor] | None = means("Every NVIDIA GPU of the host, in `nvidia-smi`'s order.", default=None)
