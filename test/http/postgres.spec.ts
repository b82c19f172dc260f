import { httpSuite } from './all.suite.js';

httpSuite();
