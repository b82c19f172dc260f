import { rm } from 'node:fs/promises';
import { join } from 'node:path';
import { Redis } from 'ioredis';
import { LocalPostgres, queryOnce } from '../../libs/local-postgres/src/index.js';
import { startAppProcess } from '../support/app-process.js';
import { outsideFolder } from '../support/outside-install.js';
import { startRedis } from '../support/redis.js';
import { INSTALLS } from './installs.js';
import { startGenerator } from './load/generator-process.js';
import { RunningApp } from './running-app.js';
import { loadWithUsage } from './usage.js';

export const POSTGRES_SETTINGS = {
  fsync: 'on',
  synchronous_commit: 'on',
  shared_buffers: '1GB',
  // So that no checkpoint falls into one contender's turn.
  max_wal_size: '8GB',
  checkpoint_timeout: '1h',
  max_connections: 600,
};
export const REDIS_SETTINGS = { appendonly: 'yes', appendfsync: 'everysec' };

/**
 * V8 shrinks the heap of a contender that waits for its turn: the young generation within seconds,
 * and the rest after a minute. These keep both as they are under steady load.
 */
const STAYS_BUSY = ['--min-semi-space-size=64', '--no-memory-reducer'];

/** The private servers, the load generator and the contenders' processes. */
export class Lab {
  postgres;
  redis;
  generator;
  redisUrl;
  private readonly installs = {};
  private databases = 0;
  private readonly warmApps = new Map();
  private readonly cleanUps = [];

  constructor(readonly plan) {}

  async start() {
    this.postgres = this.own(await LocalPostgres.start({ settings: POSTGRES_SETTINGS }));
    this.redisUrl = this.own(await startRedis(REDIS_SETTINGS)).url;
    this.redis = new Redis(this.redisUrl);
    this.own({ stop: () => this.redis.disconnect() });
    this.generator = this.own(startGenerator());
  }

  /** The contender's processes that scenarios share. */
  async sharedApps(contender) {
    const apps = this.warmApps.get(contender) ?? [];
    this.warmApps.set(contender, apps);
    while (apps.length < this.plan.processes)
      apps.push(await this.warmUp(this.own(await this.startApp(contender))));
    return apps;
  }

  /** Runs `work` on a new process and an empty database. `reach` may put a proxy before a server. */
  async withNewApp(contender, work, reach) {
    const app = await this.startApp(contender, reach);
    try {
      return await work(app);
    } finally {
      await app.stop();
    }
  }

  async warmUp(app, job = app.contender.warmUpJob) {
    const { warmUpMs: durationMs, warmUpRequests: requests } = this.plan;
    // The gauges' requests have another shape, and the first would make V8 drop its compiled code.
    await loadWithUsage(app, { ...job, durationMs, requests: 100 });
    await app.load({ ...job, durationMs, requests });
    return app;
  }

  async stop() {
    for (const resource of this.cleanUps.splice(0).reverse()) await resource.stop();
  }

  private async startApp(contender, reach = (url) => url) {
    const name = `bench_${++this.databases}`;
    await queryOnce(this.postgres.url, `CREATE DATABASE ${name}`);
    const databaseUrl = new URL(name, this.postgres.url).href;
    const { install = 'checkout', layer } = contender;
    const { folder, env } = await (this.installs[install] ??= this.install(install));
    const main = join(folder, layer ? 'on-layer.js' : 'main.js');
    const process = await startAppProcess(['--expose-gc', ...STAYS_BUSY, main], {
      ...env,
      NODE_ENV: 'production',
      LAYER: layer,
      PROTECTION: contender.protection,
      DATABASE_URL: reach(databaseUrl),
      REDIS_URL: reach(this.redisUrl),
    });
    return new RunningApp(contender, process, databaseUrl, this);
  }

  private async install(name) {
    const workspace = await outsideFolder();
    this.own({ stop: () => rm(workspace, { recursive: true }) });
    return INSTALLS[name](workspace);
  }

  private own(resource) {
    this.cleanUps.push(resource);
    return resource;
  }
}
