import { readFileSync } from 'node:fs';
import { availableParallelism, cpus, totalmem, type } from 'node:os';
import { queryOnce } from '../../libs/local-postgres/src/index.js';
import { POSTGRES_SETTINGS, REDIS_SETTINGS } from './lab.js';
import { PEER_VERSION } from './installs.js';
import { CONNECTIONS } from './running-app.js';

const versionOf = (name) =>
  JSON.parse(readFileSync(`node_modules/${name}/package.json`, 'utf8')).version;

const listed = (settings) =>
  Object.entries(settings)
    .map(([name, value]) => `\`${name}=${value}\``)
    .join(', ');

/** The hardware, the software and the method, as a Markdown list. */
export async function describeSetting({ postgres, redis, plan }) {
  const [{ server_version }] = await queryOnce(postgres.url, 'SHOW server_version');
  const redisVersion = /redis_version:(\S+)/.exec(await redis.info('server'))[1];
  return [
    `${cpus()[0].model}, ${availableParallelism()} cores, ${Math.round(totalmem() / 2 ** 30)} GiB, ` +
      `${type()}, shared by the app, the servers and the load generator`,
    `Node ${process.versions.node}, Nest ${versionOf('@nestjs/core')} on Express, ` +
      `TypeORM ${versionOf('typeorm')} with its default pool of 10`,
    `The peer is @node-idempotency/nestjs ${PEER_VERSION}, on Nest 10 and TypeORM 0.3`,
    `Postgres ${server_version}: ${listed(POSTGRES_SETTINGS)}`,
    `Redis ${redisVersion}: ${listed(REDIS_SETTINGS)}`,
    `Unless a section says otherwise, one \`repository.save()\` a request, on ${CONNECTIONS} connections`,
    `A contender has ${plan.processes} processes, which take its rounds in turn. A data layer or a large table has one`,
    "The contenders take turns in every round. A ratio is the rounds' median (that of their first half, and of their second)",
    'Rounds are added until the halves agree within 0.05, or within 5% above 1',
  ]
    .map((line) => `- ${line}.`)
    .join('\n');
}
