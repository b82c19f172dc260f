import { once } from 'node:events';
import { connect, createServer, type AddressInfo, type Socket } from 'node:net';

/** `before`: Postgres never sees the COMMIT. `after`: it commits, and the client never hears. */
export type CommitCut = 'before' | 'after';

const COMMITTED = 'C\0\0\0\x0bCOMMIT\0';

interface PlannedCut {
  when: CommitCut;
  containing: string;
  done: () => void;
}

interface Link {
  client: Socket;
  /** The startup message, which holds the application's name. */
  greeting?: Buffer;
  isSilent?: boolean;
}

const READY = 'Z\0\0\0\x05';
const FATAL = Buffer.from('E\0\0\0\x22SFATAL\0C57P01\0Mshutting down\0\0', 'latin1');

/** A loopback proxy in front of Postgres that breaks connections on demand. */
export class TcpProxy {
  private readonly server = createServer({ noDelay: true }, (client) => this.relay(client));
  private readonly sockets = new Set<Socket>();
  private readonly plannedCuts: PlannedCut[] = [];
  private readonly links = new Set<Link>();
  private endsAtStart = false;
  private refusing = false;
  private stall?: { bytes: number; done: (resume: () => void) => void };

  private constructor(private target: URL) {}

  static async start(databaseUrl: string): Promise<TcpProxy> {
    const proxy = new TcpProxy(new URL(databaseUrl));
    await once(proxy.server.listen(0, '127.0.0.1'), 'listening');
    return proxy;
  }

  /** The database's URL, through the proxy. */
  get url(): string {
    const url = new URL(this.target);
    url.port = String((this.server.address() as AddressInfo).port);
    return url.href;
  }

  /**
   * Cuts the next connection that sends a COMMIT, and resolves once it has. With `containing`, only
   * a COMMIT whose write also holds that text counts, such as a key.
   */
  cutAtCommit(when: CommitCut, containing = ''): Promise<void> {
    return new Promise((done) => this.plannedCuts.push({ when, containing, done }));
  }

  /** Pauses the first connection that has received `bytes`. Resolves to a function that resumes it. */
  stallAfter(bytes: number): Promise<() => void> {
    return new Promise((done) => (this.stall = { bytes, done }));
  }

  /** The open connections of that application lose every byte from now on, and a close too. */
  silence(applicationName: string): void {
    for (const link of this.links) link.isSilent ||= link.greeting?.includes(applicationName);
  }

  /** Until `accept()`, ends each new connection in the same chunk that says it is ready. */
  endAtStart(): void {
    this.endsAtStart = true;
  }

  /** Cuts every open connection. */
  cutAll(): void {
    for (const socket of this.sockets) socket.destroy();
  }

  cutAllBut(applicationName: string): void {
    for (const { client, greeting } of this.links)
      if (!greeting?.includes(applicationName)) client.destroy();
  }

  /** Cuts every open connection, and every new one until `accept()`. */
  refuse(): void {
    this.refusing = true;
    this.cutAll();
  }

  accept(): void {
    this.refusing = this.endsAtStart = false;
  }

  /** Sends new connections to another server, as a failover would. */
  pointAt(databaseUrl: string): void {
    this.target = new URL(databaseUrl);
  }

  async stop(): Promise<void> {
    this.refuse();
    await once(this.server.close(), 'close');
  }

  private relay(client: Socket): void {
    if (this.refusing) return void client.destroy();
    const { hostname: host, port } = this.target;
    const server = connect({ host, port: Number(port), noDelay: true });
    const link: Link = { client };
    const isDoomed = this.endsAtStart;
    this.links.add(link);
    this.closeTogether(link, client, server);
    this.closeTogether(link, server, client);

    const sendsCommit = commitSpotter();
    let cut: PlannedCut | undefined;
    client.on('data', (bytes) => {
      link.greeting ??= bytes;
      if (link.isSilent) return;
      if (sendsCommit(bytes)) cut ??= this.takeCutFor(bytes);
      if (cut?.when === 'before') client.destroy();
      else server.write(bytes);
    });
    server.on('data', (bytes) => {
      if (link.isSilent) return;
      if (isDoomed && bytes.includes(READY)) client.end(Buffer.concat([bytes, FATAL]));
      else if (!cut) client.write(bytes);
      else if (endsTransaction(bytes)) client.destroy();
    });
    server.on('data', () => this.stallIfDue(server));
    client.on('close', () => cut?.done());
  }

  private stallIfDue(server: Socket): void {
    if (!this.stall || server.bytesRead < this.stall.bytes) return;
    server.pause();
    this.stall.done(() => server.resume());
    this.stall = undefined;
  }

  private takeCutFor(bytes: Buffer): PlannedCut | undefined {
    const index = this.plannedCuts.findIndex(({ containing }) => bytes.includes(containing));
    return index < 0 ? undefined : this.plannedCuts.splice(index, 1)[0];
  }

  private closeTogether(link: Link, socket: Socket, peer: Socket): void {
    this.sockets.add(socket);
    socket.on('error', () => {}); // 'close' follows
    socket.on('close', () => {
      this.sockets.delete(socket);
      this.links.delete(link);
      if (!link.isSilent) peer.destroySoon();
    });
  }
}

/** Sees a connection's COMMITs, as text or by the name that they were prepared under. */
function commitSpotter(): (bytes: Buffer) => boolean {
  const prepared = new Map<string, string>();
  return (bytes) => {
    const sent = bytes.toString('latin1');
    for (const [, name, sql] of sent.matchAll(/(idempotency_\d+)\0([A-Z]{2}[^\0]*)\0/g)) {
      prepared.set(name, sql);
    }
    const bound = [...sent.matchAll(/\0(idempotency_\d+)\0\0/g)];
    return sent.includes('COMMIT\0') || bound.some(([, name]) => prepared.get(name) === 'COMMIT');
  };
}

/** The commit's tag, or ReadyForQuery after a commit that failed. */
function endsTransaction(bytes: Buffer): boolean {
  return bytes.includes(COMMITTED) || bytes.includes(READY);
}
