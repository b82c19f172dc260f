import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { findBinaries } from './binaries.js';
import { copyAsStandby, createCluster, lastingFolder, passwordIn } from './data-folder.js';
import { freePort } from './free-port.js';
import { queryOnce } from './query-once.js';
import { ServerProcess } from './server-process.js';
import { serverUser, temporaryFolder } from './server-user.js';

type Settings = Record<string, string | number>;

export interface LocalPostgresOptions {
  /** Keeps the data here, behind a generated password. Default: a throwaway server with none. */
  dataDir?: string;
  /** Default: a free one. */
  port?: number;
  /** As in postgresql.conf. */
  settings?: Settings;
}

/** A private Postgres server on loopback, for development and tests. */
export class LocalPostgres {
  private server?: ServerProcess;
  private binaries = '';
  private credentials = 'postgres';
  private cluster: string;

  private constructor(
    readonly port: number,
    private readonly scratchFolder: string,
    private readonly settings: Settings,
  ) {
    this.cluster = join(scratchFolder, 'cluster');
  }

  static start({ dataDir, ...options }: LocalPostgresOptions = {}): Promise<LocalPostgres> {
    return LocalPostgres.launch(options, async (postgres) => {
      if (dataDir === undefined) return createCluster(postgres.binaries, postgres.cluster);
      const folder = await lastingFolder(dataDir);
      const password = await passwordIn(folder);
      postgres.credentials = `postgres:${password.text}`;
      postgres.cluster = join(folder, 'cluster');
      await createCluster(postgres.binaries, postgres.cluster, password.file);
    });
  }

  private static async launch(
    { port, settings = {} }: LocalPostgresOptions,
    prepareCluster: (postgres: LocalPostgres) => Promise<void>,
  ): Promise<LocalPostgres> {
    const postgres = new LocalPostgres(
      port ?? (await freePort()),
      await temporaryFolder(),
      settings,
    );
    try {
      postgres.binaries = await findBinaries(postgres.scratchFolder);
      await prepareCluster(postgres);
      await postgres.restart();
      return postgres;
    } catch (error) {
      await postgres.stop();
      throw error;
    }
  }

  /** The superuser, on the database `postgres`. */
  get url(): string {
    return `postgres://${this.credentials}@127.0.0.1:${this.port}/postgres`;
  }

  /** Shuts down cleanly. A throwaway server's data is deleted. */
  async stop(): Promise<void> {
    await this.shutDown();
    await rm(this.scratchFolder, { recursive: true, force: true });
  }

  /** Ends every server process with no checkpoint: the next start recovers from the WAL. */
  async crash(): Promise<void> {
    await this.server?.abort();
  }

  /** Starts on the same port and data, after a clean shutdown if the server is running. */
  async restart(): Promise<void> {
    await this.shutDown();
    const settings = {
      ...this.settings,
      listen_addresses: '127.0.0.1',
      port: this.port,
      unix_socket_directories: '',
      cluster_name: this.name,
    };
    const flags = Object.entries(settings).flatMap(([name, value]) => ['-c', `${name}=${value}`]);
    this.server = new ServerProcess(
      join(this.binaries, 'postgres'),
      ['-D', this.cluster, ...flags],
      {
        ...serverUser,
        cwd: this.scratchFolder,
        abortSignal: 'SIGQUIT',
      },
    );
    const probe = async (): Promise<void> => {
      const [row] = await queryOnce<{ cluster_name: string }>(this.url, 'SHOW cluster_name');
      if (row.cluster_name !== this.name) throw new Error(`Port ${this.port} is in use`);
    };
    await this.server.ready(probe).catch((cause: Error) => {
      if (!cause.message.includes('"postmaster.pid" already exists')) throw cause;
      throw new Error(`Already running: another process uses ${this.cluster}.`, { cause });
    });
  }

  /** Starts a throwaway streaming standby. It is a cold copy, so this server restarts once. */
  startStandby(replicationUrl = this.url): Promise<LocalPostgres> {
    const settings = { ...this.settings, primary_conninfo: replicationUrl };
    return LocalPostgres.launch({ settings }, async (standby) => {
      standby.credentials = this.credentials;
      await this.shutDown();
      await copyAsStandby(this.cluster, standby.cluster);
      await this.restart();
    });
  }

  /** Turns a standby into a primary. */
  async promote(): Promise<void> {
    const [row] = await queryOnce<{ done: boolean }>(this.url, 'SELECT pg_promote() AS done');
    if (!row.done) throw new Error(`The standby was not promoted:\n${this.server?.output}`);
  }

  // Tells this server from another that already listens on the port.
  private get name(): string {
    return this.scratchFolder.slice(-6);
  }

  private async shutDown(): Promise<void> {
    await this.server?.stop('SIGINT');
  }
}
