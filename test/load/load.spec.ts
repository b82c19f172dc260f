import { overloadTests } from './suite/overload.js';
import { poolTests } from './suite/pool.js';

describe('overload', overloadTests);
describe('the pool', poolTests);
