import { ADAPTERS } from './adapters.js';
import { prismaClientClass } from './prisma-client.js';
import { generatedProgramTests } from './suite/generated-programs.js';
import { poolTests } from './suite/pool.js';
import { prismaTests } from './suite/prisma.js';
import { promiseTests } from './suite/promises.js';
import { startUpTests } from './suite/start-up.js';
import { transactionTests } from './suite/transactions.js';
import { useLayer } from './use-layer.js';

beforeAll(() => void prismaClientClass(), 180_000);

describe.each(Object.keys(ADAPTERS))('on %s', (name) => {
  const t = useLayer(name);
  describe('the promise', () => promiseTests(t));
  describe('inner transactions', () => transactionTests(t));
  describe('generated programs', () => generatedProgramTests(t));
  if (name === 'pg') describe('the pool', () => poolTests(t));
  if (name === 'Prisma') describe('its own ways', () => prismaTests(t));
});

describe('start-up', startUpTests);
