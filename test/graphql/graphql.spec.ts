import 'reflect-metadata';
import { inLongForm } from '../support/long-form.js';
import { useServer } from './server.js';
import { describeApps } from './apps.suite.js';
import { describeFormat } from './format.suite.js';
import { describeKeys } from './keys.suite.js';
import { describeResults } from './results.suite.js';
import { describeSteps } from './steps.suite.js';

describe.each([
  { driver: 'Apollo', style: 'code first' },
  ...inLongForm(
    { driver: 'Apollo', style: 'schema first' },
    { driver: 'Mercurius', style: 'code first' },
  ),
  { driver: 'Mercurius', style: 'schema first', graphql: { jit: 1 } },
])('$driver, $style', (config) => {
  const t = useServer(config);
  describe('keys', () => describeKeys(t));
  describe('results', () => describeResults(t));
  describe('steps', () => describeSteps(t));
});

describe('in an app', describeApps);
describe('the stored form', describeFormat);
