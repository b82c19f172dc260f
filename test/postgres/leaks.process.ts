// Sends many keys through one app, and reports what it holds before and after. It runs outside
// Jest, whose sandbox slows every request and keeps objects of its own alive.
import { Agent } from 'node:http';
import { BadRequestException, ServiceUnavailableException } from '@nestjs/common';
import { startApp } from '../support/app.js';
import { scripted } from '../support/scripted.controller.js';
import { sleep, until } from '../support/waiting.js';

const { script, controller } = scripted();
const hangUps = new Map();
let ended = 0;
script.handler = async ({ body: { n }, dataSource }) => {
  if (n % 10 === 1) throw new BadRequestException();
  if (n % 10 === 2) throw new ServiceUnavailableException();
  if (n % 10 === 3) await dataSource.transaction((manager) => manager.query('SELECT 1'));
  if (hangUps.has(n)) await sleep(1, hangUps.get(n).abort());
};
const t = await startApp({
  controllers: [controller],
  options: { onOutcome: () => ended++ },
  typeorm: { extra: { idleTimeoutMillis: 0 } },
});

let sent = 0;
async function sendKeys(count) {
  const agent = new Agent({ keepAlive: true });
  const last = sent + count;
  const client = async () => {
    while (sent < last) {
      const n = sent++;
      if (n % 100 === 4) hangUps.set(n, new AbortController());
      const signal = hangUps.get(n)?.signal;
      await t.post('/run', { key: `key-${n}`, body: { n }, agent, signal }).catch(() => {});
      hangUps.delete(n);
    }
  };
  await Promise.all(Array.from({ length: 16 }, client));
  await until(() => ended === sent);
  agent.destroy();
  await sleep(200);
}

async function holdings() {
  const { engine } = t.idempotency;
  const { pool } = await engine.store();
  const { master, connectedQueryRunners } = t.dataSource.driver;
  globalThis.gc();
  const heapBytes = process.memoryUsage().heapUsed;
  const held = {
    timers: process.getActiveResourcesInfo().filter((name) => name === 'Timeout').length,
    turns: engine.waitingRoom.turns.size,
    unfinished: engine.activity.count,
    permits: pool.freePermits,
    waiters: pool.queue.size,
    connectionsInUse: master.totalCount - master.idleCount + connectedQueryRunners.length,
    errorListeners: Math.max(...master._clients.map((client) => client.listenerCount('error'))),
    locks: await t.locks(),
  };
  return { held, heapBytes };
}

await sendKeys(2000);
const before = await holdings();
await sendKeys(100_000);
const after = await holdings();
console.log(JSON.stringify({ before, after, records: await t.records() }));
await t.close();
