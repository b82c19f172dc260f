import { setTimeout as sleep } from 'node:timers/promises';
import { LocalPostgres, queryOnce } from '../../libs/local-postgres/src/index.js';
import { audit } from '../chaos/audit.js';
import { brokenRules } from '../chaos/books.js';
import { startFleet } from '../chaos/fleet.js';
import { Workload } from '../chaos/workload.js';
import { TcpProxy } from '../support/tcp-proxy.js';

const TEST_TIMEOUT_MS = 180_000;
const cleanUps = [];

afterEach(async () => {
  while (cleanUps.length > 0) await cleanUps.pop().stop();
});

async function started(starting) {
  cleanUps.push(await starting);
  return cleanUps.at(-1);
}

/** Under load, the primary loses its standby, runs on for a moment and dies. The standby takes over. */
async function failOver(syncState) {
  const primary = await started(LocalPostgres.start());
  const replicationLink = await started(TcpProxy.start(primary.url));
  const standby = await started(primary.startStandby(replicationLink.url));
  if (syncState === 'sync') {
    await queryOnce(primary.url, `ALTER SYSTEM SET synchronous_standby_names = '*'`);
    await queryOnce(primary.url, 'SELECT pg_reload_conf()');
  }
  const fleet = await started(startFleet(primary.url));
  const workload = await started(new Workload(fleet, 1));
  const replication = () => queryOnce(primary.url, 'SELECT sync_state FROM pg_stat_replication');

  await workload.runDuring(async () => {
    await workload.reached(400);
    expect(await replication()).toEqual([{ sync_state: syncState }]);
    replicationLink.refuse();
    // An asynchronous primary goes on answering. A synchronous one holds its commits.
    await (syncState === 'sync' ? sleep(1_500) : workload.reached(workload.count + 100));
    await primary.crash();
    await standby.promote();
    fleet.proxy.pointAt(standby.url);
    await workload.reached(workload.count + 400);
  });
  return brokenRules(await audit(workload, standby.url));
}

test(
  'promoting a synchronous standby loses no acknowledged answer',
  async () => expect(await failOver('sync')).toEqual([]),
  TEST_TIMEOUT_MS,
);

test(
  'promoting an asynchronous standby loses answers, but never half of one',
  async () => {
    const broken = await failOver('async');
    expect(broken).toContain('everything acknowledged exists');
    expect(broken).not.toContain('no order has two payments');
    expect(broken).not.toContain('the ledger agrees with every payment');
  },
  TEST_TIMEOUT_MS,
);
